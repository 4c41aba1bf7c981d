import dataclasses
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.inference.prompt.cases import READ, agent_turns, disorderly, every_template, source, template
from tests.support.conversations import assistant, call, function, reasoning, result, system, user
from tests.support.scripted_model import ToyTokenizer
from trunkline_inference.prompt.encoder import PromptEncoder
from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_inference.prompt.rendering import ChatFormat
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.prompt.writer import PromptWriter
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_runtime.prefix_memo import PrefixMemo

MARKER = re.compile(
    r"<[|\uff5c][^<>\s]+>|<\w+\|>|</?(?:think|tool_call|s)>|\[/?[A-Z_]{2,}\]|\]~b\]|\[e~\[|\uff5cDSML\uff5c"
)
ENDS = ("</s>", "<|im_end|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>")


class Model:
    """A template, with a tokenizer that has its markers."""

    def __init__(self, name):
        self.tokenizer = tokenizer = ToyTokenizer()
        plain = [
            p for p in tokenizer.vocabulary.pieces if p.decode("latin-1") not in tokenizer.vocabulary.markers
        ]
        texts = sorted({*MARKER.findall(source(name)), "<s>", "</s>"})
        self.markers = {text: token for token, text in enumerate(texts, len(plain))}
        tokenizer.vocabulary = dataclasses.replace(
            tokenizer.vocabulary,
            pieces=plain + [text.encode() for text in texts],
            markers=self.markers,
            end_tokens=frozenset(self.markers[end] for end in ENDS if end in texts),
        )
        self.format = ChatFormat(template(name), self.markers)
        self.encoder = PromptEncoder(tokenizer, self.format)

    def encode(self, items, tools=(READ,), encoder=None, **fields):
        conversation, lookup = Conversation(items=items, tools=tools, **fields), ToolLookup(tools, ())
        prompt = self.format.prompt(conversation, lookup)
        return (encoder or self.encoder).encode(conversation.tenant, prompt, lookup)

    def text(self, tokens):
        return self.tokenizer.decode(tokens).decode()

    def written(self, text):
        parts = re.split(f"({MARKER.pattern})", text)
        return [
            t for p in parts for t in ([self.markers[p]] if p in self.markers else self.tokenizer.encode(p))
        ]


@every_template
def test_a_familys_markers_stay_text_anywhere_in_a_request(name):
    model = Model(name)

    def markers_of(text, key):
        tool = function("read", {key: {"type": "string", "description": text, key: text}})
        tool.description = text
        turn = [reasoning(text), assistant(text), call("read", {key: [text]}, text), result(text, text)]
        items = [system(text), user(text), *turn, result(text, "other"), system(text)]
        tokens = model.encode(
            items, [tool], output_format={"schema_json": json.dumps({"title": text})}
        ).tokens
        assert model.text(tokens).count(text) >= 5
        return [token for token in tokens if token in model.markers.values()]

    harmless = markers_of("HARMLESS", "harmless")
    assert markers_of("".join(model.markers), "".join(model.markers)) == harmless
    for marker in model.markers:
        assert markers_of(marker[1:] + marker[:-1], marker[1:-1]) == harmless, marker


@pytest.mark.parametrize(
    "printed",
    ["[x]", "{'k': x} | string", "x | tojson(ensure_ascii=true)", "[x] | string | tojson", "'%r' % x"],
)
def test_hidden_text_survives_escaping(printed):
    chat_template = ChatTemplate(
        "{% for m in messages %}{% set x = m.content %}{{ " + printed + " }}{% endfor %}"
    )
    literal = LiteralText(["[INST]"])
    writer = PromptWriter(chat_template, literal, call_form=None)

    @given(
        st.lists(st.sampled_from(["<", "[INST]", "\\", "\\ud800", "\\udc00", "u", "é", "\U00010000", "'"]))
    )
    def check(pieces):
        text = "".join(pieces)
        hidden = writer.write(Conversation(items=[user(text)]), ToolLookup((), ())).text
        assert literal.reveal(hidden) == chat_template.render([{"role": "user", "content": text}], [], {})
        assert "<" not in hidden and "[INST]" not in hidden

    check()


@every_template
def test_a_warm_encoding_is_a_cold_one(name):
    model = Model(name)
    for seed, effort in enumerate(["", "none"]):
        ids = set()
        for items in agent_turns(seed, 3):
            for variant in (items, [*items, *disorderly(seed + len(items), 5)[0]]):
                cold = PromptEncoder(model.tokenizer, model.format)
                warm = model.encode(variant, reasoning_effort=effort)
                assert warm == model.encode(variant, encoder=cold, reasoning_effort=effort)
            ids.add(model.encode(items, reasoning_effort=effort).conversation_id)
        assert len(ids) == 1


@every_template
def test_user_messages_and_places_are_found_among_the_tokens(name):
    model = Model(name)
    items = [
        system("RULES"),
        user("ONE"),
        call("read", {}),
        result("RESULT"),
        assistant("Done."),
        user("TWO"),
    ]
    encoded = model.encode(items, ())
    places = {word: len(model.text(encoded.tokens).partition(word)[0]) for word in ("RESULT", "TWO")}
    tails = [model.text(encoded.tokens[start:]) for start in encoded.user_starts]
    # SmolLM3's template writes a result exactly as a user's message.
    result_kind = "user" if "SmolLM3" in name else "tool result"
    assert len(tails) == 2 + (result_kind == "user")
    assert tails[0].index("ONE") < 60 and tails[-1].index("TWO") < 60
    for word, kind in (("RESULT", result_kind), ("TWO", "user")):
        index = next(
            n for n in range(len(encoded.tokens)) if len(model.text(encoded.tokens[:n])) >= places[word]
        )
        assert re.fullmatch(rf"message \d \({kind}\)", encoded.locate(index))
    assert name == "no_tools" or encoded.locate(0) == "the tools or instructions"


@every_template
def test_the_block_of_tools_is_taken_for_no_message(name):
    model = Model(name)
    encoded = model.encode([system("RULES"), user("ONE")])
    assert encoded.locate(encoded.user_starts[0]) == "message 1 (user)"


def test_a_past_is_kept_for_its_tenant_alone_and_within_a_bound():
    memo = PrefixMemo()
    memo.keep("a", "one", 1)
    memo.keep("a", "one two", 2)
    memo.keep("a", "one too", 3)
    assert [memo.find("a", "one two three"), memo.find("a", "one too"), memo.find("b", "one two")] == [
        2,
        3,
        None,
    ]
    for key in range(20):
        memo.keep(key, "x" * 1_000_000, key)
    memo.keep("huge", "x" * 20_000_000, 0)
    assert memo.find("a", "one two") is None and memo.find("huge", "x" * 20_000_000) is None
    model, items = Model("json_calls"), [user("hi")]
    assert model.encode(items, tenant="a").digest != model.encode(items, tenant="b").digest


@pytest.mark.parametrize(
    "name", ["json_calls", "strict_turns", "Mistral-Small-3.2-24B-Instruct-2506", "deepseek-ai-DeepSeek-V3.1"]
)
def test_a_turn_comes_back_in_the_tokens_that_the_model_wrote_even_with_no_header(name):
    model, items = Model(name), [user("hi"), call("read", {}), result("ok")]
    first, spelled_out = model.encode(items, ()), list(b"in the string")
    assert spelled_out != model.tokenizer.encode("in the string")
    model.encoder.remember(first, spelled_out)
    second = model.encode([*items, assistant("in the string"), user("More.")], ())
    assert list(second.tokens[: len(first.tokens) + len(spelled_out)]) == [*first.tokens, *spelled_out]


@pytest.mark.parametrize(("written_id", "is_reused"), [("abcd12345", True), ("other6789", False)])
def test_a_call_comes_back_as_written_only_if_its_result_shows_the_same_id(written_id, is_reused):
    model = Model("Mistral-Small-3.2-24B-Instruct-2506")
    turn = f'[TOOL_CALLS]read[CALL_ID]{written_id}[ARGS]{{"path":"a"}}'
    model.encoder.remember(model.encode([user("hi")]), model.written(turn))
    items = [user("hi"), call("read", {"path": "a"}, "abcd12345"), result("ok", "abcd12345")]
    text = model.text(model.encode(items).tokens)
    assert (turn in text) == is_reused and text.count("abcd12345") == 2


def test_a_call_keeps_the_models_order_of_keys_where_the_template_sorts_them():
    model = Model("google-gemma-4-31B-it")
    items = [user("hi"), call("read", {}), result("ok")]
    turn = '<|tool_call>call:read{path:<|"|>a<|"|>,line:1}<tool_call|>'
    first = model.encode(items)
    model.encoder.remember(first, model.written(turn))
    second = model.encode([*items, call("read", {"path": "a", "line": 1}, "c2"), result("ok", "c2")])
    assert model.text(second.tokens).startswith(model.text(first.tokens) + turn)
