import asyncio
import json
import threading

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from websockets.asyncio.client import connect

from tests.edge.apis.responses.test_websocket import ask
from tests.edge.client import DEADLINE, body, error_of
from tests.edge.scripted_worker import ACCEPTED, finish, text
from trunkline_edge.core import json_body, thread_offload
from trunkline_edge.core.limits import MAX_HEAD_BYTES
from trunkline_edge.http import bodies, connection_limits

POST = b"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\n"
TRICKY = st.text('\\",[{]}:é', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TRICKY,
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner),
    max_leaves=8,
)


async def answer_to(edge, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", edge.port)
    writer.write(data)
    answer = await asyncio.wait_for(reader.read(), DEADLINE)
    writer.close()
    return answer


def num_inner_values(value):
    if not isinstance(value, list | dict):
        return 0
    children = list(value.values() if isinstance(value, dict) else value)
    return max(len(children), 1) + sum(map(num_inner_values, children))


@given(JSON, st.integers(1, 9))
def test_values_are_counted_as_a_decoder_finds_them_wherever_the_pieces_end(value, piece_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_PIECE_BYTES", piece_bytes)
        assert json_body.count_values(json.dumps(value).encode()) == num_inner_values(value)
        patch.setattr(json_body, "MAX_VALUES", 2)
        assert json_body.has_too_many_values(json.dumps(value).encode()) == (num_inner_values(value) > 2)


async def test_headers_are_bounded_before_any_key_is_asked_for(edge):
    head = b"GET /health HTTP/1.1\r\nConnection: close\r\nPadding: %b\r\n\r\n"
    room = MAX_HEAD_BYTES - len(head % b"")
    assert (await answer_to(edge, head % (b"a" * room))).startswith(b"HTTP/1.1 200")
    refusal = await answer_to(edge, head % (b"a" * (room + 1)))
    assert refusal.startswith(b"HTTP/1.1 431") and b"larger than 64 KB" in refusal


async def test_a_request_that_never_arrives_is_ended_but_a_slow_answer_is_not(edge, worker, monkeypatch):
    monkeypatch.setattr(connection_limits, "MAX_ARRIVAL_SECONDS", 0.5)
    worker.play(ACCEPTED, go_on := asyncio.Event(), text("Late."), finish())
    slow = asyncio.create_task(edge.post())
    await asyncio.wait_for(worker.is_waiting.wait(), DEADLINE)
    async with connect(f"ws://127.0.0.1:{edge.port}/v1/responses", proxy=None) as socket:
        starts = [
            POST + b"Half: a",
            POST + b"Content-Length: 9\r\n\r\n{",
            POST + b"Transfer-Encoding: chunked\r\n\r\n",
        ]
        for answer in await asyncio.gather(*(answer_to(edge, start) for start in starts)):
            assert answer.startswith(b"HTTP/1.1 408") and b"did not arrive" in answer
        assert (await ask(socket))["status"] == "completed"
    go_on.set()
    assert "Late." in (await slow).text


async def test_a_keys_open_bodies_are_bounded_together_and_released(edge, worker, monkeypatch):
    monkeypatch.setattr(thread_offload, "MAX_HELD_BYTES", 15_000)
    large = json.dumps(body(input="a" * 10_000)).encode()
    worker.play(ACCEPTED, go_on := asyncio.Event(), text("Late."), finish())
    first = asyncio.create_task(edge.http.post("/v1/responses", content=large))
    await asyncio.wait_for(worker.is_waiting.wait(), DEADLINE)
    error_of(await edge.http.post("/v1/responses", content=large), 429)
    packed = {"content": zstandard.compress(large), "headers": {"content-encoding": "zstd"}}
    error_of(await edge.http.post("/v1/responses", **packed), 429)
    async with connect(f"ws://127.0.0.1:{edge.port}/v1/responses", proxy=None) as socket:
        assert (await ask(socket, input="a" * 10_000))["status"] == 429
    go_on.set()
    await first
    assert (await edge.http.post("/v1/responses", **packed)).status_code == 200


async def test_stored_items_count_towards_the_values_of_a_request_that_continues_them(edge, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_VALUES", 500)
    monkeypatch.setattr(json_body, "MAX_VALUES", 500)
    items = [{"role": "user", "content": "a"}] * 100
    first = await edge.respond(input=items)
    refusal = await edge.refusal(413, input=items, previous_response_id=first["id"])
    assert "JSON values" in refusal["message"]


async def test_one_keys_heavy_work_keeps_no_other_from_a_thread():
    async def work(share, function):
        with share.charged():
            return await thread_offload.off_loop_if(True, function, DEADLINE)

    released, ada, bob = threading.Event(), thread_offload.ThreadQuota(), thread_offload.ThreadQuota()
    slow = asyncio.gather(*(work(ada, released.wait) for _ in range(64)))
    await asyncio.sleep(0)
    await work(bob, lambda _: released.set())
    assert all(await slow)
