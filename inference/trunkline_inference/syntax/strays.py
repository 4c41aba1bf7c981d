"""Recovers stray tool calls: those in the common JSON format, from a model whose template has another.

They are not constrained by a grammar. They count only at the end of a turn, and for an offered tool.
"""

import json
import re
from collections.abc import Iterator

from trunkline_inference.syntax.calls import USUAL_ARGUMENT_KEYS, json_members
from trunkline_inference.syntax.description import Notation
from trunkline_inference.syntax.layout import CALL_START, CallPatterns, Opener, Trust
from trunkline_inference.syntax.literals import Literals, LiteralScan
from trunkline_inference.syntax.patterns import GAP, Miss, any_of, as_text, exactly, run_without
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import WrittenCall

# Models put these tags around a stray call in place of their own wrapper.
_TAGS = ("tool_call", "tools", "function_call")
_FENCES = ("```json", "```")
_NAME_TAG = "<function="
_IGNORED_WORDS = (
    *_FENCES,
    *(f"<{slash}{tag}>" for tag in _TAGS for slash in ("", "/")),
    "</function>",
    *"[],;}",
)
_NAME_FIRST = re.compile(rb"(?:%b)?([\w.:/-]{1,512}+)>?\s*(?=\{)" % _NAME_TAG.encode())
_LITERALS = Literals(Notation(is_python=True))


def stray_openers(wrapper: str) -> Iterator[Opener]:
    """Yields the openers of stray calls. `wrapper` is the first marker of the syntax's own calls, if any."""
    quote = any_of([exactly('"'), exactly("'")])
    word = run_without(" <>\"'{}[]", 128, greed="+")
    name = CALL_START + word.named("name")
    to_value = quote + GAP + exactly(":") + GAP + quote
    other = quote + any_of([exactly("id"), exactly("type")]) + to_value + word + quote + exactly(",") + GAP
    braces = (exactly("[") + GAP).optional() + exactly("{") + exactly("{").optional() + GAP
    named = quote + exactly("name") + to_value + name + quote
    envelope = braces + other.optional(2) + named
    fence = (any_of(list(map(exactly, _FENCES))) + GAP).optional()
    if wrapper:
        yield Opener(exactly(wrapper) + GAP + fence + envelope, Trust.STRAY)
        yield Opener(exactly(wrapper) + GAP + name + GAP + exactly("{"), Trust.STRAY)
    tag = any_of([exactly(f"<{tag}>") for tag in _TAGS]) + GAP
    # A code fence is not accepted here, since that is how a model shows an example.
    yield Opener(tag.optional() + envelope, Trust.ALONE)
    yield Opener(exactly(_NAME_TAG) + name + exactly(">") + GAP + exactly("{"), Trust.ALONE)
    function = quote + exactly("function") + quote + GAP + exactly(":") + GAP + exactly("{") + GAP
    yield Opener(tag + braces + other.optional(2) + function + named, Trust.DECLARATION)


def stray_calls(
    text: bytearray, position: int, patterns: CallPatterns, tools: ToolLookup, is_whole_answer: bool
) -> list[WrittenCall] | None:
    """Returns the stray calls from `position` on, or None if anything else follows."""
    is_wrapped = bool(patterns.wrapper) and text.startswith(patterns.wrapper.encode(), position)
    if not (is_wrapped or is_whole_answer):
        return None
    words = filter(None, (patterns.wrapper, *patterns.closers.words, *_IGNORED_WORDS))
    # Some templates show the model its braces doubled.
    ignored = re.compile(rb"(?:%b|\s|\{(?=\{))*+" % "|".join(map(re.escape, words)).encode())
    calls: list[WrittenCall] = []
    num_fences = 0
    while True:
        skipped = ignored.match(text, position)
        assert skipped
        position, num_fences = skipped.end(), num_fences + skipped[0].count(b"```")
        if position == len(text):
            # A fence that is left over closes the code block in which they stand.
            return None if num_fences % 2 else calls
        named = _NAME_FIRST.match(text, position)
        start = named.end() if named else position
        end = LiteralScan(_LITERALS, start).read(text, ended=True) if text[start] == ord("{") else Miss.NEVER
        if isinstance(end, Miss) or not (written := _LITERALS.as_json(as_text(text[start:end]))):
            return None
        call = WrittenCall(name=as_text(named[1]), arguments=written) if named else _unpacked(written)
        if call is None or not _fits(call, tools, is_wrapped):
            return None
        calls.append(call)
        position = end


def _unpacked(written: str) -> WrittenCall | None:
    members = json_members(written)
    name, others = members.get("name", ""), sorted(members.keys() - {"name", "id", "type"})
    if name.startswith('"') and len(others) == 1 and others[0] in USUAL_ARGUMENT_KEYS:
        return WrittenCall(name=name[1:-1], arguments=members[others[0]])
    return None


def _fits(call: WrittenCall, tools: ToolLookup, is_wrapped: bool) -> bool:
    """Whether the call fits an offered tool.

    Without the wrapper, only its keys tell a call from other JSON, such as the tool's own schema.
    """
    tool = tools.find(call.name)
    if tool is None or is_wrapped:
        return tool is not None
    return (
        call.arguments.startswith("{") and json.loads(call.arguments).keys() <= tools.properties(tool).keys()
    )
