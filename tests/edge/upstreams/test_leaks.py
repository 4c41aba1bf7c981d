"""Calls and reasoning that an upstream leaves in its text, and arguments that it joins wrongly."""

import json
import random

import pytest

from tests.edge.upstreams.replies import call_chunk, chunk, ended, event, message
from trunkline_edge.upstreams.chat_reader import ChatReader
from trunkline_edge.upstreams.listing import ModelFacts
from trunkline_edge.upstreams.quirks import UpstreamQuirks
from trunkline_edge.upstreams.responses_reader import ResponsesReader
from trunkline_edge.upstreams.vendors import Vendor
from trunkline_edge.upstreams.wire import UpstreamRequestSpec
from trunkline_protos.conversation_pb2 import Conversation, Finish, Tool, ToolChoice, ToolName

BAR = "\N{FULLWIDTH VERTICAL LINE}"
ARGUMENTS = '{"path": "a} \\" </tool_call> b"}'
OBJECT = f'{{"name": "read", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
QWEN = "<function=read>\n<parameter=path>\nit's {\n</parameter>\n</function>"
MARKED = {
    "Hermes": HERMES,
    "two calls": f"{HERMES}\n{HERMES}\n",
    "name last": f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "read"}}</tool_call>',
    "Python's quotes": "<tool_call>{'name': 'read', 'arguments': {'path': 'a'}}</tool_call>",
    "a brace short": '<tool_call>{"name": "read", "arguments": {"path": "a"}</tool_call>',
    "Qwen": f"<tool_call>\n{QWEN}\n</tool_call>",
    "Qwen, unwrapped": QWEN,
    "a respelled name": "<function=docs.Find-Page>{}</function>",
    "GLM": "<tool_call>read<arg_key>path</arg_key><arg_value>a b</arg_value></tool_call>",
    "GLM, no arguments": "<tool_call>read</tool_call>",
    "Gemma": '<|tool_call>call:read{path:<|"|>a "} b<|"|>}<tool_call|>',
    "Harmony": "<|start|>assistant<|channel|>commentary to=functions.read "
    f"<|constrain|>json<|message|>{ARGUMENTS}",
    "Mistral": f"[TOOL_CALLS]read[ARGS]{ARGUMENTS}[TOOL_CALLS]read[ARGS]{{}}",
    "Mistral Nemo": f"[TOOL_CALLS][{OBJECT}, {OBJECT}]",
    "DeepSeek V3": (
        "<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>read\n```json\n{}\n```"
        "<|tool▁call▁end|><|tool▁calls▁end|>"
    ).replace("|", BAR),
    "DeepSeek V4": (
        '<|DSML|tool_calls>\n<|DSML|invoke name="read">\n<|DSML|parameter name="path" string="true">a'
        "</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|tool_calls>"
    ).replace("|", BAR),
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>{}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "MiniMax": '<minimax:tool_call>\n<invoke name="read">\n<parameter name="path">a</parameter>\n</invoke>\n'
    "</minimax:tool_call>",
    "Llama": '<|python_tag|>{"type": "function", "name": "read", "parameters": {}}',
    "Command R": '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "read", "parameters": {}}]'
    "<|END_ACTION|>",
    "LFM": '<|tool_call_start|>[read(path="a")]<|tool_call_end|>',
}
ON_A_LINE = {
    "cut off": '<tool_call>\n{"name": "read", "arguments": {"pa',
    "Gemma, bare": 'call:read{path:<|"|>a<|"|>}',
    "Harmony, bare": f"commentary to=functions.read json{ARGUMENTS}",
    "MiniMax M3": ']<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name="read">'
    "]<]minimax[>[<path>a]<]minimax[>[</path>"
    "]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>",
}
WHOLE_ANSWERS = [
    OBJECT,
    f"[{OBJECT}]",
    f"```json\n{OBJECT}\n```",
    '[read(path="a")]',
    f"{HERMES}\nI will wait.",
]
PROSE = [
    "A call starts with <tool_call> and ends with </tool_call>",
    "Open with <function=read> and go on.",
    "Use <function=read><parameter=path> and then the value",
    "<tool_call> read is the tag",
    f"{HERMES} is how a call looks.",
    HERMES.replace("read", "write"),
    f"Like this:\n\n    <tool_call>{OBJECT}</tool_call>",
    f"```json\n{OBJECT}\n```\nThat would read it.",
    '{"name": "read", "description": "Reads.", "parameters": {}}',
    '{"read": {"count": 3}}',
    "[read](https://example.org) a < b, c[0] <b>bold</b> `x\nto",
    "call: read the file first",
    "Put it between <think> and </think>.",
    "<thinking>Asked for.</thinking> Yes. <thi",
]


def reader_for(reader_type=ChatReader, **fields):
    tools = [Tool(name=ToolName(name=name)) for name in ("read", "mcp__docs__find_page")]
    conversation = Conversation(tools=tools, **fields)
    quirks = UpstreamQuirks("responses")
    return reader_type(
        UpstreamRequestSpec(
            "u", "m", Vendor(), (), conversation, ModelFacts(), quirks, None, lambda _item: True
        )
    )


def events_of(reader, payloads):
    events = []
    for payload in payloads:
        reader.read([json.dumps(payload).encode()])
        events += reader.take()
    return events


def read_in(pieces, reader_type=ChatReader, **fields):
    """Returns the reasoning, the text and whether a call was lost."""
    if reader_type is ChatReader:
        payloads = [*(chunk(content=piece) for piece in pieces), chunk("stop")]
    else:
        payloads = [
            {"type": "response.output_text.delta", "output_index": 0, "delta": each} for each in pieces
        ]
        payloads += [event("output_item.done", item=message("".join(pieces))), ended()]
    events = events_of(reader := reader_for(reader_type, **fields), payloads)
    finish = reader.finish()
    events += reader.take()
    reasoning, text = ("".join(getattr(each, kind) for each in events) for kind in ("reasoning", "text"))
    return reasoning, text, finish.reason == Finish.REASON_BROKEN_CALL


def read(text):
    """Reads the text whole, by characters and in random pieces, on both APIs. All must agree."""
    cuts = sorted(random.Random(text).choices(range(len(text) + 1), k=len(text) // 4))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    whole = read_in([text])
    assert read_in(list(text)) == read_in(pieces) == read_in(pieces, ResponsesReader) == whole, text
    return whole


@pytest.mark.parametrize("syntax", MARKED | ON_A_LINE)
def test_a_call_in_the_text_is_hidden_and_reported(syntax):
    call = (MARKED | ON_A_LINE)[syntax]
    for before in ["", "Run `ls`:\n```sh\nls\n```\n", *["I will look."] * (syntax in MARKED)]:
        assert read(before + call) == ("", before, True)


@pytest.mark.parametrize("text", WHOLE_ANSWERS)
def test_an_answer_that_is_a_call_is_hidden_and_reported(text):
    assert read(text) == ("", "", True)


@pytest.mark.parametrize("syntax", MARKED)
def test_an_example_is_shown_whole_and_a_call_after_it_is_still_found(syntax):
    call = MARKED[syntax]
    span = [] if "```" in call else ["So: `{}`"]
    for form in ("I would write:\n\n{}\n\nShall I?", "Write {} there.", "See:\n````\n{}\n````", *span):
        assert read(example := form.format(call)) == ("", example, False)
        assert read(f"{example}\n{HERMES}") == ("", f"{example}\n", True)


@pytest.mark.parametrize("text", PROSE)
def test_prose_is_shown_whole(text):
    assert read(text) == ("", text, False)


def test_no_call_can_stand_where_the_client_rules_calls_out():
    assert read_in([HERMES], tool_choice=ToolChoice(mode=ToolChoice.MODE_NONE)) == ("", HERMES, False)
    assert read_in([OBJECT], output_format={"schema_json": "{}"}) == ("", OBJECT, False)


@pytest.mark.parametrize(
    "shown", ["Fine", "to be", "a < b", "<div>x", "x[i] y", "```py\nif a <tool_call", f"So:\n{QWEN}\nThat is"]
)
def test_text_that_is_no_call_flows_at_once(shown):
    events = events_of(reader_for(), [chunk(content=character) for character in shown])
    assert "".join(each.text for each in events) == shown


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a < b</think>\n\nYes, </think> ends it.", ("a < b", "Yes, </think> ends it.", False)),
        ("\n<think>a</think><think>b</think>c", ("ab", "\nc", False)),
        ("<think>never closed </thi", ("never closed </thi", "", False)),
        (f"<think>Look.</think>\n{HERMES}", ("Look.", "", True)),
        (f"<think>So:\n{QWEN}\n</think>Reading.", (f"So:\n{QWEN}\n", "Reading.", True)),
        (f"<think>So:\n{QWEN}\nor <not></think>No.", (f"So:\n{QWEN}\nor <not>", "No.", False)),
        ("<|channel>thought\nHm.<channel|>Yes.", ("\nHm.", "Yes.", False)),
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            ("Hm.", "Yes.", False),
        ),
        (f"<|channel|>analysis<|message|>Hm.<|end|>{MARKED['Harmony']}", ("Hm.", "", True)),
    ],
)
def test_a_leading_block_is_reasoning(text, expected):
    assert read(text) == expected


def test_any_text_is_read_the_same_however_it_is_split_and_only_a_call_is_lost():
    parts = [
        *"`\n <>[]{}\"'\\:,(~",
        "```",
        "    ",
        "read",
        "word",
        "call:",
        "to=",
        '<|"|>',
        "[TOOL_CALLS]",
        OBJECT,
    ]
    parts += ["<tool_call>", "</tool_call>", "<function=", "<parameter=path>", '"arguments"', HERMES, QWEN]
    generator, outcomes = random.Random(7), set()
    for _ in range(300):
        text = "".join(generator.choices(parts, k=generator.randint(1, 9)))
        _, shown, is_lost = read(text)
        assert text.startswith(shown) and (shown != text) == is_lost, text
        outcomes.add(is_lost)
    assert outcomes == {True, False}


def test_log_probabilities_follow_their_text_when_it_was_held():
    payloads = [chunk(content=piece) for piece in ("<", "b", "> x")]
    for payload in payloads:
        [choice] = payload["choices"]
        choice["logprobs"] = {"content": [{"token": choice["delta"]["content"], "logprob": -1}]}
    text, logprobs = events_of(reader_for(), payloads)
    assert text.text.encode() == b"".join(token.piece for token in logprobs.logprobs.tokens) == b"<b> x"


A, B = '{"path":"a"}', '{"path":"b"}'


def one_call(*pieces):
    return [call_chunk(0, "c", "read", pieces[0]), *(call_chunk(arguments=piece) for piece in pieces[1:])]


JOINED = {
    "a placeholder first": (one_call("{}", A[:4], A[4:]), [A]),
    "a placeholder last": (one_call(A, "{}"), [A]),
    "a placeholder, and the name again": (
        [call_chunk(0, "c", "read", "{}"), call_chunk(0, "c", "read", A)],
        [A],
    ),
    "sent again": (one_call(A[:4], A[4:], '{"path": "a"}'), [A]),
    "each piece is all so far": (one_call(A[:3], A[:9], A), [A]),
    "two calls in one": (one_call(f"{A}\n{B}"), [A, B]),
    "two calls or two halves": (one_call(A + '{"limit":1}'), [A + '{"limit":1}']),
    "repeated": ([call_chunk(0, "c", "read", A), call_chunk(3, "c", "read", '{"path": "a"}')], [A]),
    "announced, then sent": ([call_chunk(0, "c", "read", ""), call_chunk(1, "c", "read", A)], [A]),
    "an index for each piece": ([call_chunk(0, "c", "read", A[:4]), call_chunk(1, arguments=A[4:])], [A]),
    "twice on purpose": ([call_chunk(0, "c", "read", A), call_chunk(1, "d", "read", A)], [A, A]),
    "left in the text too": ([chunk(content=HERMES), *one_call(A)], [A]),
}


@pytest.mark.parametrize("style", JOINED)
def test_repeated_and_joined_pieces_give_the_calls_that_were_meant(style):
    chunks, meant = JOINED[style]
    events = events_of(reader := reader_for(), [*chunks, chunk("tool_calls")])
    finish = reader.finish()
    assert [each.call.arguments for each in events + reader.take()] == meant
    assert finish.reason == Finish.REASON_STOP


@pytest.mark.parametrize("reason", ["tool_calls", "function_call_filter: MALFORMED_FUNCTION_CALL"])
def test_a_call_that_the_server_swallowed_is_reported(reason):
    events_of(reader := reader_for(), [chunk(content="Looking."), chunk(reason)])
    assert reader.finish().reason == Finish.REASON_BROKEN_CALL
