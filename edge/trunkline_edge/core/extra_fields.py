"""The rule for a request's fields that no decoder reads: each is passed on, refused, or named as left out."""

from collections.abc import Iterable, Mapping

import msgspec

from trunkline_edge.core.json_body import raw_fields
from trunkline_runtime.errors import InvalidRequest

_USE_A_SCHEMA = "Ask for a JSON schema, or declare a custom tool with a grammar."
# Other servers' fields that decide the answer's form. Leaving one out would give a wrong answer.
SHAPING_FIELDS = {
    **dict.fromkeys(("guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), _USE_A_SCHEMA),
    **dict.fromkeys(("grammar", "regex", "ebnf", "structural_tag"), _USE_A_SCHEMA),
    **dict.fromkeys(("json_schema", "guided_json", "response_format"), "Use this API's own output format."),
    **dict.fromkeys(("stop_token_ids", "stop_regex"), "Use stop sequences."),
    **dict.fromkeys(("continue_final_message", "add_generation_prompt"), "End with a user's message."),
    **dict.fromkeys(("logit_bias", "allowed_token_ids", "bad_words", "echo"), "Leave it out."),
    **dict.fromkeys(("ignore_eos", "min_tokens", "include_stop_str_in_output"), "Leave it out."),
}
# A local model takes these as variables of its chat template.
TEMPLATE_FIELDS = ("chat_template_kwargs", "enable_thinking")
# A shaping field with one of these values asks for what happens anyway.
_NEUTRAL = (b"false", b"0", b'""', b"[]", b"{}")
_NEUTRAL_BY_NAME = {"add_generation_prompt": (b"true",)}


def extra_fields(body: bytes, request: msgspec.Struct, left_out: set[str]) -> dict[str, bytes]:
    """Returns, as JSON, the body's fields that `request` has no place for.

    Those inside a group of settings, such as `reasoning.max_tokens`, are added to `left_out` instead.
    """
    return unread_fields(raw_fields(body), request, left_out)


def unread_fields(
    fields: Mapping[str, msgspec.Raw], request: msgspec.Struct, left_out: set[str]
) -> dict[str, bytes]:
    """The same for a body that has been split into its fields."""
    extra = {}
    for name, raw in fields.items():
        if name not in request.__struct_fields__:
            if (value := bytes(raw)) != b"null" and not _is_neutral(name, value):
                extra[name] = value
        elif isinstance(group := getattr(request, name), msgspec.Struct):
            inner: set[str] = set()
            inner.update(extra_fields(bytes(raw), group, inner))
            left_out.update(f"{name}.{each}" for each in inner)
    return extra


def _is_neutral(name: str, value: bytes) -> bool:
    return name in SHAPING_FIELDS and value in _NEUTRAL_BY_NAME.get(name, _NEUTRAL)


def leave_out_fields(names: Iterable[str], left_out: set[str]) -> None:
    """Adds the fields to `left_out`. Raises InvalidRequest for one that would shape the answer."""
    for name in names:
        if advice := SHAPING_FIELDS.get(name):
            raise InvalidRequest(f"`{name}` is not supported for this model. {advice}")
        left_out.add(name)
