"""What the parser needs of a call syntax."""

from dataclasses import dataclass
from typing import Protocol

from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.syntax.words import Miss
from trunkline_protos.conversation_pb2 import WrittenCall


class CallReader(Protocol):
    """Reads one call from growing output, each byte once. A shallow copy is an independent reader."""

    @property
    def name_start(self) -> int | None:
        """None where the name does not come first."""

    @property
    def is_irregular(self) -> bool:
        """Whether it has overlooked a slip of the model's, which the grammar cannot follow."""

    def read(self, text: bytearray, ended: bool) -> tuple[WrittenCall, int] | Miss:
        """The whole call and where it ends. `ended` says that no more output will come."""


@dataclass(frozen=True)
class Opening:
    """The whole opener of a call: more than a tag, which prose may mention."""

    reader: CallReader
    # A line break follows the tag, as in the template. That marks a call even in the middle of a line.
    breaks_line: bool = False
    has_wrapper: bool = True


class CallSyntax(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def name_terminator(self) -> bytes: ...

    def open(self, text: bytearray, position: int, tools: ToolLookup) -> Opening | Miss: ...
