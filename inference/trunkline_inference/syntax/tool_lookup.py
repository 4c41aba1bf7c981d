"""Which offered tool a written name means, by the spellings that the toolbroker sent."""

import json
import re
from collections.abc import Collection, Sequence

from trunkline_protos.conversation_pb2 import Spelling, Tool


class ToolLookup:
    def __init__(self, tools: Sequence[Tool], spellings: Sequence[Spelling]) -> None:
        self.tools = {tool.name.name: tool for tool in tools}
        self._spellings = spellings
        self._keys: dict[str, list[str]] = {}

    def find(self, written: str) -> Tool | None:
        if written in self.tools:
            return self.tools[written]
        for spelling in self._spellings:
            if re.fullmatch(spelling.pattern, written):
                return self.tools.get(spelling.tool)
        return None

    def keys_of(self, tool: Tool) -> list[str]:
        """The names of the tool's declared arguments."""
        if tool.name.name not in self._keys:
            properties = json.loads(tool.parameters_json).get("properties")
            self._keys[tool.name.name] = list(properties) if isinstance(properties, dict) else []
        return self._keys[tool.name.name]

    def patterns(self, names: Collection[str]) -> list[str]:
        """The patterns that lead to these tools."""
        return [spelling.pattern for spelling in self._spellings if spelling.tool in names]
