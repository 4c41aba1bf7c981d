"""`/v1/responses` over WebSocket: a frame in is a request, and each frame out is a stream event."""

import asyncio

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from trunkline_edge.apis.responses.creation import create
from trunkline_edge.apis.responses.input_cache import InputCache
from trunkline_edge.apis.responses.memory import ResponseHistory
from trunkline_edge.core.errors import needs_an_event, report_for
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.http.bodies import LeftOutNotice, admit_body, model_header, tenant_of
from trunkline_edge.http.error_responses import openai_error
from trunkline_edge.http.streaming import Events, TurnStream
from trunkline_edge.services import Services
from trunkline_edge.telemetry.request_context import note_error
from trunkline_edge.telemetry.request_log import frame_request
from trunkline_runtime.errors import InvalidRequest, TrunklineError

MAX_WAITING_FRAMES = 4


class _Frame(msgspec.Struct):
    type: str = ""


class ResponsesSocket:
    """Answers one request at a time. The next may continue the last response, even if that is not stored."""

    def __init__(
        self, socket: WebSocket, services: Services, notice: LeftOutNotice, inputs: InputCache
    ) -> None:
        self._socket = socket
        self._services = services
        self._notice = notice
        self._history = ResponseHistory(services.store, inputs, tenant_of(socket), holds_latest=True)
        # The turn metadata header is dropped, since it describes only the connection's first request.
        self._headers = {
            name: value for name, value in socket.headers.items() if name != "x-codex-turn-metadata"
        }
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._has_left = asyncio.Event()

    async def serve(self) -> None:
        await self._socket.accept()
        reading = asyncio.create_task(self._read())
        try:
            while (frame := await self._frames.get()) is not None and not self._has_left.is_set():
                with frame_request(self._socket.scope, frame):
                    try:
                        # A connection outlives reloads.
                        with self._services.drain.admitted(), self._services.latest() as services:
                            await self._answer(frame, services)
                    except TrunklineError as error:
                        await self._send([_error_frame(error)])
        finally:
            reading.cancel()

    async def _read(self) -> None:
        """Queues incoming frames. It keeps reading during a turn, to notice when the client leaves."""
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                if self._frames.qsize() >= MAX_WAITING_FRAMES:
                    self._has_left.set()
                    await self._socket.close(1008, f"More than {MAX_WAITING_FRAMES} requests are waiting.")
                    return
                self._frames.put_nowait(message.get("bytes") or (message.get("text") or "").encode())
        finally:
            self._has_left.set()
            self._frames.put_nowait(None)

    async def _answer(self, frame: bytes, services: Services) -> None:
        await admit_body(frame)
        if decode_body(frame, _Frame).type != "response.create":
            raise InvalidRequest("A frame's `type` must be `response.create`.")
        creation = await create(services, frame, self._headers, self._history)
        # This call only logs what was left out, since a frame has no headers.
        self._notice.headers(creation.left_out)
        stream = TurnStream(creation.encoder, self._send)
        error = await stream.run(creation.events, self._has_left.wait(), self._services.stopping)
        if error and (stream.has_begun or needs_an_event(error)):
            await stream.fail(error)
        elif error:
            raise error

    async def _send(self, events: Events) -> None:
        try:
            for event in events:
                # A frame that holds the response carries the header, as an error's frame carries its own.
                if "response" in event and (headers := model_header()):
                    event["headers"] = headers
                if not self._has_left.is_set():
                    await self._socket.send_text(msgspec.json.encode(event).decode())
        except WebSocketDisconnect:
            self._has_left.set()


def _error_frame(error: TrunklineError) -> dict[str, object]:
    report = report_for(error)
    note_error(report.status, report.code, str(error))
    body = openai_error(report.status, report.code, str(error))
    return {"type": "error", "status": report.status, **body, "headers": dict(report.headers)}
