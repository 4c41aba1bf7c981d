import asyncio
import threading

import pytest

from tests.support.fake_embedder import FakeEmbedder
from trunkline_inference.server.embedding_thread import EmbeddingThread
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import Unavailable


async def embed(thread, *texts):
    request = GenerateRequest(conversation={"embedding": {"inputs": [{"text": text} for text in texts]}})
    return [event async for batch in thread.generate(request) for event in batch]


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_query_waits_for_one_batch_of_an_index_which_stops_if_it_is_cancelled(is_cancelled):
    embedder, gate = FakeEmbedder(), threading.Event()
    embedder.before_batch = gate.wait
    thread = EmbeddingThread(embedder, max_requests=8)
    async with thread.scheduling():
        index = asyncio.create_task(embed(thread, *["i" * 30] * 3))
        query = asyncio.create_task(embed(thread, "q"))
        while thread.stats().running < 2 or not embedder.batches:
            await asyncio.sleep(0.001)
        if is_cancelled:
            index.cancel()
        gate.set()
        await asyncio.wait([index, query])
    assert "".join(chr(batch[0][0]) for batch in embedder.batches) == ("iq" if is_cancelled else "iqii")


async def test_a_failed_engine_ends_the_worker():
    embedder = FakeEmbedder()
    embedder.before_batch = lambda: 1 / 0
    thread = EmbeddingThread(embedder, max_requests=8)
    with pytest.raises(ZeroDivisionError):
        async with thread.scheduling() as running:
            with pytest.raises(Unavailable, match="engine failed"):
                await embed(thread, "a")
            assert running.done()
