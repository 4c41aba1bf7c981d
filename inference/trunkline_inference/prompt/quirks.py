"""What a template demands of its messages. The defaults demand nothing."""

import enum
from dataclasses import dataclass


class TextBesideCall(enum.Enum):
    IN_PLACE = enum.auto()
    # The template shows text or reasoning there, but not both.
    AS_REASONING = enum.auto()
    # The template drops or misplaces it, so we put it before the call in the rendered prompt.
    SPLICED = enum.auto()
    OWN_MESSAGE = enum.auto()


# Values of `Quirks.reasoning_field` that name no field: the reasoning opens the content.
AS_TAGS, AS_PART = "<think>", "<part>"


@dataclass(frozen=True)
class Quirks:
    # The roles whose content must be a list of parts.
    roles_with_parts: frozenset[str] = frozenset()
    # None where it has no system message.
    system_role: str | None = "system"
    takes_late_system: bool = True
    takes_repeated_roles: bool = True
    takes_user_after_result: bool = True
    needs_user: bool = False
    needs_user_first: bool = False

    lists_tools: bool = True
    # It reads `tool.name`, not `tool.function.name`.
    bare_tools: bool = False
    shows_calls: bool = True
    arguments_as_text: bool = False
    # The content of a turn that has only calls.
    no_text: str | None = ""
    # None where results must come as user messages.
    result_role: str | None = "tool"
    takes_parallel_calls: bool = True
    needs_short_ids: bool = False
    # Where ids are made of `{name}` and `{index}` (in the turn) or `{count}` (in the conversation).
    id_form: str | None = None
    text_beside_call: TextBesideCall = TextBesideCall.IN_PLACE
    # The template's text for a call, and its part before the name.
    call_example: str = ""
    call_lead: str = ""

    # None where it shows no reasoning.
    reasoning_field: str | None = None
    # The field for a turn with calls, which some templates read apart.
    call_reasoning_field: str | None = None
