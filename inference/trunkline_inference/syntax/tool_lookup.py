"""Which offered tool a written name means, by the spellings that the toolbroker sent."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from trunkline_protos.conversation_pb2 import Spelling, Tool


class ToolLookup:
    def __init__(self, tools: Sequence[Tool], spellings: Sequence[Spelling]) -> None:
        self.tools = {tool.name.name: tool for tool in tools}
        self._spellings = spellings
        self._found: dict[str, Tool | None] = dict(self.tools)
        self._properties: dict[str, dict[str, Any]] = {}

    def find(self, written: str) -> Tool | None:
        if written not in self._found:
            names = (spelling.tool for spelling in self._spellings if re.fullmatch(spelling.pattern, written))
            self._found[written] = self.tools.get(next(names, ""))
        return self._found[written]

    def properties(self, tool: Tool) -> dict[str, Any]:
        """The schemas of the tool's declared arguments, by key."""
        if tool.name.name not in self._properties:
            properties = json.loads(tool.parameters_json).get("properties")
            self._properties[tool.name.name] = properties if isinstance(properties, dict) else {}
        return self._properties[tool.name.name]

    def takes_string(self, tool: Tool, key: str) -> bool:
        """Whether that argument can be nothing but a string."""
        schema = self.properties(tool).get(key)
        return isinstance(schema, dict) and schema.get("type") == "string"

    def patterns(self, names: Collection[str]) -> list[str]:
        """The patterns that lead to these tools."""
        return [spelling.pattern for spelling in self._spellings if spelling.tool in names]
