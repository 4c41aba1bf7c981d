"""A Chat Completions server that takes no time: `python -m bench.gateway.mock_upstream PORT STEP_SECONDS`."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route


class _Limit(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None


def _chunk(delta: dict[str, str], finish_reason: str | None = None, **fields: Any) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "mock", "choices": choices}
    return b"data: %b\n\n" % msgspec.json.encode(chunk | fields)


async def _words(count: int, step_seconds: float) -> AsyncIterator[bytes]:
    for number in range(count):
        if step_seconds:
            await asyncio.sleep(step_seconds - time.monotonic() % step_seconds + 0.001)
        # LiteLLM fails a stream whose chunks repeat.
        yield _chunk({"content": f" w{number}"})
    yield _chunk(
        {}, "length", usage={"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
    )
    yield b"data: [DONE]\n\n"


def main(port: int, step_seconds: float) -> None:
    async def complete(request: Request) -> Response:
        limit = msgspec.json.decode(await request.body(), type=_Limit)
        count = limit.max_tokens or limit.max_completion_tokens or 1
        return StreamingResponse(_words(count, step_seconds), media_type="text/event-stream")

    async def health(_request: Request) -> Response:
        return Response()

    app = Starlette(
        routes=[Route("/v1/chat/completions", complete, methods=["POST"]), Route("/health", health)]
    )
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
