"""Which offered tool a written name means, by the spellings that the toolbroker sent."""

import re
from collections.abc import Collection, Sequence

from trunkline_protos.conversation_pb2 import Spelling, Tool


class ToolLookup:
    def __init__(self, tools: Sequence[Tool], spellings: Sequence[Spelling]) -> None:
        self.tools = {tool.name.name: tool for tool in tools}
        self._spellings = spellings

    def find(self, written: str) -> Tool | None:
        if written in self.tools:
            return self.tools[written]
        for spelling in self._spellings:
            if re.fullmatch(spelling.pattern, written):
                return self.tools.get(spelling.tool)
        return None

    def patterns(self, names: Collection[str]) -> list[str]:
        """The patterns that lead to these tools."""
        return [spelling.pattern for spelling in self._spellings if spelling.tool in names]
