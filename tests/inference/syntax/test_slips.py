"""Calls as real models write them, where that is not as their templates do."""

import pytest

from tests.inference.syntax.families import Read, families
from tests.support.conversations import function
from trunkline_protos.conversation_pb2 import Finish

TOOLS = [function("sh", {"cmd": {"type": "string"}})]
LS, PWD = ("sh", {"cmd": "ls"}), ("sh", {"cmd": "pwd"})
USUAL = '{"name": "sh", "arguments": {"cmd": "ls"}}'
FENCED = f"```json\n{USUAL}\n```"


@families("json_calls", "tag_calls", "no_tools")
@pytest.mark.parametrize(
    "body",
    [
        USUAL,
        f"[{USUAL}]",
        f"{{{USUAL}}}",
        f"{USUAL}}}",
        FENCED,
        USUAL.replace('"', "'"),
        USUAL.replace("{", '{"id": "1", ', 1),
    ],
)
def test_the_usual_json_in_the_template_s_wrapper_is_a_call(family, body):
    output = f"On it.\n<tool_call>\n{body}\n</tool_call>"
    assert family.parse(output, TOOLS) == Read("", "On it.", [LS])


@families("id_after_name")
@pytest.mark.parametrize("body", [f"[{USUAL}]", 'sh{"cmd": "ls"}'])
def test_a_call_in_a_sister_model_s_form_arrives(family, body):
    assert family.parse(f"[RUN]{body}", TOOLS) == Read("", "", [LS])


@families("no_tools")
@pytest.mark.parametrize(
    "answer", [USUAL, f"<tools>\n{USUAL}\n</tools>", '<function=sh>{"cmd": "ls"}</function>']
)
def test_an_answer_that_is_nothing_but_a_call_needs_no_wrapper(family, answer):
    assert family.parse(answer, TOOLS) == Read("", "", [LS])
    for prose in (f"Like this:\n{answer}\nSee?", f"{answer}\nThat is the form.", answer.replace("sh", "ada")):
        assert family.parse(prose, TOOLS) == Read("", prose, [])
    assert family.parse(answer, TOOLS, reason=Finish.REASON_MAX_OUTPUT_TOKENS).calls == []
    assert family.parse(answer, TOOLS, output_format={"schema_json": "{}"}) == Read("", answer, [])


@families("no_tools", "json_calls", "tag_calls")
@pytest.mark.parametrize("quote", ["'", '"'])
def test_an_answer_that_opens_with_a_copy_of_the_tool_list_is_asked_for_again(family, quote):
    start = "<tools>\n{'type': 'function', 'function': {'name': 'sh'".replace("'", quote)
    copy = start + ", 'parameters': {'properties': {'cmd': 'ls'}}}}\n</tools>".replace("'", quote)
    for answer in (start, copy):
        assert family.parse(answer, TOOLS) == Read("", "", [], Finish.REASON_BROKEN_CALL)
    for text in (f"My tools:\n{copy}", f"```\n{copy}\n```", copy.replace("sh", "ada"), copy[8:-9]):
        assert family.parse(text, TOOLS) == Read("", text, [])


@families("no_tools")
@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "sh", "parameters": {"type": "object"}}',
        '{"name": "sh", "description": "A shell.", "parameters": {}}',
        '{"name": "sh"}',
    ],
)
def test_other_json_that_names_a_tool_stays_text(family, answer):
    assert family.parse(answer, TOOLS) == Read("", answer, [])


@families("no_tools", "json_array", "tag_calls")
def test_a_code_block_is_never_run_and_one_that_is_the_whole_answer_is_asked_for_again(family):
    for block in (FENCED, f"```xml\n{family.calls(LS, PWD)}\n```\n"):
        assert family.parse(block, TOOLS) == Read("", "", [], Finish.REASON_BROKEN_CALL)
    for prose in (f"{FENCED}\nThat is the form.", f"Like this:\n{FENCED}", FENCED.replace("sh", "ada")):
        assert family.parse(prose, TOOLS) == Read("", prose, [])


@families("json_calls", "tag_calls", "key_value_tags", "channels")
def test_a_code_block_may_start_right_after_the_reasoning(family):
    opening, close = family.thought_tags
    block = f"```xml\n{family.calls(LS)}\n```\nLike that."
    assert family.parse(f"{opening}Hm.{close}{family.says(block)}", TOOLS) == Read("Hm.", block, [])


@families("json_calls", "tag_calls", "marker_quotes", "numbered")
def test_a_call_that_ends_the_reasoning_counts_only_if_nothing_follows_that(family):
    opening, close = family.thought_tags
    thought = f"Hm.\n{family.calls(LS)}"
    output = f"{opening}{thought}\n{close}\n"
    assert family.parse(output, TOOLS) == Read("Hm.", "", [LS])
    assert family.parse(output + "Listing.", TOOLS) == Read(
        thought, "Listing.", [], Finish.REASON_BROKEN_CALL
    )
    answer = "No listing is needed, since " + "the folder is empty and " * 20 + "that is all."
    assert family.parse(output + answer, TOOLS) == Read(thought, answer, [])
    assert family.parse(output + family.calls(PWD), TOOLS) == Read(thought, "", [PWD])


@families("bare_json")
def test_what_separates_bare_calls_is_no_text(family):
    assert family.parse(f"{family.calls(LS)}; {family.calls(PWD)}", TOOLS) == Read("", "", [LS, PWD])


@families("marker_quotes")
def test_a_bare_key_may_be_quoted(family):
    assert family.parse(family.calls(LS).replace("cmd", '"cmd"'), TOOLS) == Read("", "", [LS])


@families("tag_calls")
def test_a_value_that_quotes_its_own_key_loses_nothing(family):
    call = ("sh", {"cmd": "a\n</parameter>\n<parameter=cmd>\nb"})
    assert family.parse(family.calls(call), TOOLS) == Read("", "", [call])


@families("xml_elements")
@pytest.mark.parametrize("command", ["get '/?a=1&region=eu&timestamp=2'", "f(&param, &notes)", "echo &copy;"])
def test_an_ampersand_that_starts_no_entity_of_xml_stays(family, command):
    output = family.calls(("sh", {"cmd": "TEXT"})).replace("TEXT", f"{command} &amp;&#38;&#x26;&lt;&quot;")
    assert family.parse(output, TOOLS).calls == [("sh", {"cmd": f'{command} &&&<"'})]
