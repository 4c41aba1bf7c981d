"""A Chat Completions and Responses server that takes no time: `python -m bench.gateway.mock_upstream PORT`.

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

from bench.gateway.requests import MODEL, RELAYED_MODEL


class _Limit(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None


def _chunk(delta: dict[str, str], finish_reason: str | None = None, **fields: Any) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "mock", "choices": choices}
    return b"data: %b\n\n" % msgspec.json.encode(chunk | fields)


def _event(kind: str, **fields: Any) -> bytes:
    event = {"type": f"response.{kind}", **fields}
    return b"event: response.%b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode(event))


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


class _Model:
    def __init__(self) -> None:
        self._step_seconds = 0.0

    async def set_pace(self, request: Request) -> Response:
        self._step_seconds = request.path_params["seconds"]
        return Response()

    async def answer(self, request: Request) -> Response:
        limit = msgspec.json.decode(await request.body(), type=_Limit)
        count = limit.max_tokens or limit.max_completion_tokens or limit.max_output_tokens or 1
        write = _responses if request.url.path.endswith("responses") else _chat
        return StreamingResponse(write(self._words(count), count), media_type="text/event-stream")

    async def _words(self, count: int) -> AsyncIterator[str]:
        for number in range(count):
            if step := self._step_seconds:
                await asyncio.sleep(step - time.monotonic() % step + 0.001)
            # LiteLLM fails a stream whose chunks repeat.
            yield f" w{number}"


async def _models(_request: Request) -> Response:
    entries = [{"id": name, "object": "model"} for name in (MODEL, RELAYED_MODEL)]
    return JSONResponse({"object": "list", "data": entries})


def main(port: int) -> None:
    model = _Model()
    routes = [
        Route("/v1/chat/completions", model.answer, methods=["POST"]),
        Route("/v1/responses", model.answer, methods=["POST"]),
        Route("/pace/{seconds:float}", model.set_pace),
        Route("/v1/models", _models),
        Route("/health", _models),
    ]
    uvicorn.run(Starlette(routes=routes), host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    main(int(sys.argv[1]))
