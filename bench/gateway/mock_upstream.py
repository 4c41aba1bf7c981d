"""An upstream of every kind that takes no time: `python -m bench.gateway.mock_upstream PORT`.

It writes one event for each token, up to the request's limit. `GET /pace/SECONDS` sets the time between them.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from bench.gateway.requests import FEW_TOKENS, MODEL_OF_KIND

# LiteLLM raises a lower limit to this one, which is the least that OpenAI's Responses takes.
_RAISED_LIMIT = 16


class _Limit(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None


def _chunk(delta: dict[str, str], finish_reason: str | None = None, **fields: Any) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "mock", "choices": choices}
    return b"data: %b\n\n" % msgspec.json.encode(chunk | fields)


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def _event(kind: str, **fields: Any) -> bytes:
    return _named(f"response.{kind}", **fields)


async def _chat(words: AsyncIterator[str], count: int) -> AsyncIterator[bytes]:
    async for word in words:
        yield _chunk({"content": word})
    usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
    yield _chunk({}, "length", usage=usage) + b"data: [DONE]\n\n"


async def _responses(words: AsyncIterator[str], count: int) -> AsyncIterator[bytes]:
    response = {"id": "resp_1", "object": "response", "created_at": 0, "model": "mock", "output": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
    yield _event("created", response=response | {"status": "in_progress"})
    yield _event("output_item.added", output_index=0, item=item | {"status": "in_progress"})
    text = []
    async for word in words:
        text.append(word)
        yield _event("output_text.delta", item_id="msg_1", output_index=0, content_index=0, delta=word)
    part = {"type": "output_text", "text": "".join(text), "annotations": []}
    done = item | {"content": [part], "status": "completed"}
    usage = {"input_tokens": 1, "output_tokens": count, "total_tokens": count + 1}
    whole = response | {"status": "completed", "output": [done], "usage": usage}
    yield _event("output_item.done", output_index=0, item=done) + _event("completed", response=whole)


async def _messages(words: AsyncIterator[str], count: int) -> AsyncIterator[bytes]:
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "content": []}
    yield _named("message_start", message=message | {"usage": {"input_tokens": 1, "output_tokens": 1}})
    yield _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
    async for word in words:
        yield _named("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
    end = _named("message_delta", delta={"stop_reason": "max_tokens"}, usage={"output_tokens": count})
    yield _named("content_block_stop", index=0) + end + _named("message_stop")


_WRITERS = {"/v1/chat/completions": _chat, "/v1/responses": _responses, "/v1/messages": _messages}


class _Model:
    def __init__(self) -> None:
        self._step_seconds = 0.0

    async def set_pace(self, request: Request) -> Response:
        self._step_seconds = request.path_params["seconds"]
        return Response()

    async def answer(self, request: Request) -> Response:
        limit = msgspec.json.decode(await request.body(), type=_Limit)
        count = limit.max_tokens or limit.max_completion_tokens or limit.max_output_tokens or 1
        count = FEW_TOKENS if limit.max_output_tokens == _RAISED_LIMIT else count
        write = _WRITERS[request.url.path]
        return StreamingResponse(write(self._words(count), count), media_type="text/event-stream")

    async def _words(self, count: int) -> AsyncIterator[str]:
        for number in range(count):
            if step := self._step_seconds:
                await asyncio.sleep(step - time.monotonic() % step + 0.001)
            # LiteLLM fails a stream whose chunks repeat.
            yield f" w{number}"


async def _models(_request: Request) -> Response:
    entries: list[dict[str, Any]] = [{"id": name, "object": "model"} for name in MODEL_OF_KIND.values()]
    entries[-1]["supported_endpoints"] = ["/v1/messages"]
    return JSONResponse({"object": "list", "data": entries})


def main(port: int) -> None:
    model = _Model()
    routes = [
        *(Route(path, model.answer, methods=["POST"]) for path in _WRITERS),
        Route("/pace/{seconds:float}", model.set_pace),
        Route("/v1/models", _models),
        Route("/health", _models),
    ]
    uvicorn.run(Starlette(routes=routes), host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    main(int(sys.argv[1]))
