"""Claude behind the mock upstream: it checks a request, bills it, and streams a turn with signed thinking."""

import hashlib
import itertools
import json
import secrets

from anthropic.types import ModelCapabilities

from tests.edge.upstreams.messages import billing
from tests.edge.upstreams.messages.rules import EFFORTS, MIDDLE, NEWEST, OLDEST, check_messages, require
from tests.edge.upstreams.replies import Raw, halves, whole

OPUS, SONNET, HAIKU = "claude-opus-5-5", "claude-sonnet-4-6", "claude-haiku-4-5-20251001"
_FAMILIES = {"opus": NEWEST, "sonnet": MIDDLE, "haiku": OLDEST}
_PAGE = 20


def model_named(name):
    return next((model for family, model in _FAMILIES.items() if family in name), MIDDLE)


def claude_error(status, kind, message, **headers):
    return whole({"type": "error", "error": {"type": kind, "message": message}}, status, **headers)


def sse(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def block_events(index, start, *deltas):
    yield sse("content_block_start", index=index, content_block=start)
    yield from (sse("content_block_delta", index=index, delta=delta) for delta in deltas)
    yield sse("content_block_stop", index=index)


def text_events(index, text):
    deltas = ({"type": "text_delta", "text": half} for half in halves(text))
    return block_events(index, {"type": "text", "text": ""}, *deltas)


def call_events(index, name, arguments):
    start = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(8)}", "name": name, "input": {}}
    deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in ("", *halves(arguments)))
    return block_events(index, start, *deltas)


def started(**usage):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "stop_reason": None}
    return sse("message_start", message=message | {"usage": {"input_tokens": 9, "output_tokens": 1} | usage})


def stopped(reason, sequence=None):
    usage = {"input_tokens": None, "output_tokens": 20, "output_tokens_details": {"thinking_tokens": 5}}
    delta = {"stop_reason": reason, "stop_sequence": sequence}
    return sse("message_delta", delta=delta, usage=usage) + sse("message_stop")


def _listed(name):
    def flags(**supported):
        return {key: {"supported": bool(value)} for key, value in supported.items()}

    model = model_named(name)
    kinds = flags(**{kind: kind in model.thinking for kind in ("adaptive", "enabled", "disabled")})
    capabilities = flags(image_input=True, pdf_input=True, structured_outputs=True) | {
        "thinking": {"supported": True, "types": kinds},
        "effort": {"supported": bool(model.efforts), **flags(**{e: e in model.efforts for e in EFFORTS})},
    }
    assert capabilities.keys() <= ModelCapabilities.model_fields.keys()
    limits = {"max_input_tokens": model.context, "max_tokens": model.max_tokens}
    return {"id": name, "type": "model", "lifecycle": "active", "capabilities": capabilities, **limits}


class MockClaude:
    def __init__(self):
        self.cache = billing.PromptCache()
        # The retired models fill the list's first page.
        retired = [_listed(f"claude-old-{n}") | {"lifecycle": "retired"} for n in range(_PAGE)]
        self.models = retired + [_listed(name) for name in (OPUS, SONNET, HAIKU)]
        self.key = secrets.token_hex()

    def list(self, query):
        limit = int(query.get("limit", _PAGE))
        return whole({"data": self.models[:limit], "has_more": len(self.models) > limit})

    def accept(self, seen):
        """Raises Refused, or bills the request."""
        body, model = seen.body, model_named(seen.body["model"])
        check_messages(body, seen.headers, model)
        prompt = billing.positions(body)
        for before, position in itertools.pairwise(prompt):
            if "thinking" in (block := position.block).get("type", ""):
                signed = self._signature(body, before, block.get("thinking"))
                require(
                    block.get("signature", block.get("data")) == signed,
                    "Invalid `signature` in `thinking` block",
                )
        size = prompt[-1].tokens
        require(size <= model.context, f"prompt is too long: {size} tokens > {model.context} maximum")
        self.cache.bill(billing.billed_positions(body), model.least_cached_tokens)

    def accept_chat(self, body, field):
        prompt = billing.billed_positions(billing.as_messages(body, field))
        self.cache.bill(prompt, model_named(body["model"]).least_cached_tokens)

    def answer(self, body, turn):
        """Streams a Turn. Its `sealed` asks for a redacted block. Only a request that thinks gets either."""
        bill = self.cache.bills[-1]
        events = [
            started(
                input_tokens=bill.whole - bill.read - bill.written,
                cache_read_input_tokens=bill.read,
                cache_creation_input_tokens=bill.written,
            ),
            sse("ping"),
        ]
        blocks = self._thinking_blocks(body, turn)
        for index, block in enumerate(blocks):
            events += _thinking_events(index, block)
        if turn.text:
            events += text_events(len(blocks), turn.text)
        for index, (name, arguments) in enumerate(turn.calls, len(blocks) + bool(turn.text)):
            events += call_events(index, name, json.dumps(arguments))
        return Raw([*events, stopped("tool_use" if turn.calls else "end_turn")])

    def _thinking_blocks(self, body, turn):
        model = model_named(body["model"])
        asked = body.get("thinking", {"type": "adaptive" if model.is_newest else "disabled"})
        is_shown = asked.get("display") == "summarized" or not model.is_newest
        texts = [turn.reasoning if is_shown else ""] * bool(turn.reasoning) + [None] * bool(turn.sealed)
        blocks = []
        for text in texts if asked["type"] != "disabled" else ():
            written = [{"role": "assistant", "content": blocks}]
            before = billing.positions(body | {"messages": body["messages"] + written})[-1]
            signed = self._signature(body, before, text)
            redacted = {"type": "redacted_thinking", "data": signed}
            blocks.append(
                redacted if text is None else {"type": "thinking", "thinking": text, "signature": signed}
            )
        return blocks

    def _signature(self, body, before, text):
        bound = before.digest if model_named(body["model"]).is_newest else ""
        return hashlib.sha512(f"{self.key}{body['model']}{bound}{text}".encode()).hexdigest()


def _thinking_events(index, block):
    if "data" in block:
        return block_events(index, block)
    deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(block["thinking"])]
    signed = {"type": "signature_delta", "signature": block["signature"]}
    return block_events(index, {"type": "thinking", "thinking": "", "signature": ""}, *deltas, signed)
