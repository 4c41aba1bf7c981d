"""/v1/completions and /v1/embeddings through OpenAI's SDK, on real workers and on an upstream."""

import asyncio
import contextlib
import logging
import socket
import threading

import numpy as np
import openai
import pytest

from tests.edge.client import DEADLINE, error_of, running_edge
from tests.support import openai_schema
from tests.support.code_model import MIDDLE, PREFIX, SUFFIX, code_model
from tests.support.fake_embedder import FakeEmbedder, vector_of
from trunkline_inference.server import grpc_service
from trunkline_runtime.config import load_config
from trunkline_runtime.key_file import Grant, KeyFile

REPLY = "return é\n\nmore"
# The SDK calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture
def models():
    return {"code": code_model(REPLY), "embed": FakeEmbedder()}


@pytest.fixture
async def edge(models, state, broker, monkeypatch):
    """One upstream is down. The other is an edge that serves the same workers as `up-code` and `up-embed`."""
    monkeypatch.setattr("trunkline_edge.upstreams.model.RETRY_DELAYS", ())

    def config(name, prefix, more=""):
        tables = (f'[models.{prefix}{each}]\nworkers = "unix:{state}/{each}"\n' for each in models)
        (file := state / f"{name}.toml").write_text(f'state_dir = "{name}"\n' + "".join(tables) + more)
        return load_config(file)

    async with contextlib.AsyncExitStack() as stack:
        for name, model in models.items():
            await stack.enter_async_context(grpc_service.running(model, name, f"unix:{state}/{name}", state))
        upstream = await stack.enter_async_context(running_edge(config("far", "up-"), broker, []))
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        more = f"""
            [upstreams.far]
            kind = "chat"
            base_url = "http://127.0.0.1:{upstream.port}/v1"
            models = ["up-*"]
            [upstreams.gone]
            kind = "chat"
            base_url = "http://127.0.0.1:{closed.getsockname()[1]}/v1"
            models = ["gone"]
            [routes.either]
            models = ["gone", "code"]
            [routes.vectors]
            models = ["gone", "embed"]
        """
        client = await stack.enter_async_context(running_edge(config("near", "", more), broker, []))
        async with asyncio.timeout(DEADLINE):
            for each in (upstream, client):
                while (await each.http.get("/local-models")).text.count('"loaded"') < len(models):
                    await asyncio.sleep(0.01)
        yield client


async def test_a_completion_is_the_same_whole_streamed_raw_and_through_an_upstream(edge, gpt):
    for model in ("code", "up-code"):
        request = {"model": model, "prompt": "def f():", "suffix": "\nf()", "stop": "\n\n"}
        whole = await gpt.completions.create(**request)
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("return é", "stop")
        if openai_schema.has_schema():
            openai_schema.assert_valid(whole.to_dict(), "CreateCompletionResponse")
        stream = await gpt.completions.create(**request, stream=True, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
        assert "".join(chunk.choices[0].text for chunk in chunks) == "return é"
        assert chunks[-1].choices[0].finish_reason == "stop"
        assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
        raw = await gpt.completions.create(
            model=model, prompt=[f"{PREFIX}def f():{SUFFIX}\nf(){MIDDLE}"], max_tokens=3
        )
        assert (raw.choices[0].text, raw.choices[0].finish_reason) == ("ret", "length")
        assert raw.usage.prompt_tokens == whole.usage.prompt_tokens


async def test_every_form_of_input_and_output_gives_the_same_vectors(edge, gpt):
    texts = [f"text {number}" for number in range(300)]
    tokens = [list(text.encode()) for text in texts]
    expected = np.array([vector_of(each) for each in tokens])
    for model in ("embed", "up-embed"):
        for given, count in [(texts, 300), (tokens[:2], 2), (texts[0], 1), (tokens[0], 1)]:
            for encoding in ({}, {"encoding_format": "float"}):  # the SDK's default is base64
                answer = await gpt.embeddings.create(model=model, input=given, **encoding)
                assert [entry.index for entry in answer.data] == list(range(count))
                assert np.array_equal([entry.embedding for entry in answer.data], expected[:count])
                assert answer.usage.prompt_tokens == sum(map(len, tokens[:count]))
        if openai_schema.has_schema():
            openai_schema.assert_valid(answer.to_dict(), "CreateEmbeddingResponse")
        [short] = (await gpt.embeddings.create(model=model, input=texts[0], dimensions=2)).data
        assert np.allclose(short.embedding, expected[0, :2] / np.linalg.norm(expected[0, :2]))


async def test_a_bad_request_is_told_its_cause(edge):
    embed, complete = {"model": "embed", "input": "a"}, {"model": "code", "prompt": "a"}
    chat = {"messages": [{"role": "user", "content": "Hi."}]}
    for path, body, cause in [
        ("embeddings", embed | {"input": ["a", "b" * 65]}, "Input 1 has 65 tokens"),
        ("embeddings", embed | {"input": "b" * 10**6}, "Input 0 has 1000000 characters"),
        ("embeddings", embed | {"model": "up-embed", "input": "b" * 65}, "Input 0 has 65 tokens"),
        ("embeddings", embed | {"input": ["a", ""]}, "Input 1 is empty"),
        ("embeddings", embed | {"input": []}, "`input` must be"),
        ("embeddings", embed | {"input": ["a", 1]}, "`input` must be"),
        ("embeddings", embed | {"input": ["a"] * 2049}, "the limit is 2048"),
        ("embeddings", embed | {"input": [256]}, "token 256"),
        ("embeddings", embed | {"dimensions": 5}, "has only 4"),
        ("embeddings", embed | {"model": "code"}, "makes no embeddings"),
        ("completions", complete | {"model": "embed"}, "is an embedding model"),
        ("completions", complete | {"prompt": ["a", "b"]}, "the limit is 1"),
        ("completions", complete | {"prompt": [1], "suffix": ""}, "must be text"),
        ("completions", complete | {"n": 2}, "`n`"),
        ("completions", complete | {"echo": True}, "`echo`"),
        ("completions", complete | {"logprobs": 1}, "`logprobs`"),
        ("chat/completions", chat | {"model": "embed"}, "is an embedding model"),
        ("chat/completions", chat | {"model": "code"}, "`template_file`"),
        ("messages/count_tokens", chat | {"model": "embed"}, "is an embedding model"),
    ]:
        answer = await edge.http.post(f"/v1/{path}", json=body)
        assert answer.status_code == 400 and cause in answer.json()["error"]["message"], (body, answer.text)
    listed = (await edge.http.get("/v1/models")).json()
    assert {"code", "embed"} <= {each["id"] for each in listed["data"]} - {
        each["slug"] for each in listed["models"]
    }


async def test_keys_limits_and_the_monitor_cover_both(edge, gpt, state):
    key = KeyFile(state / "near").add("editor", Grant(models=("code", "embed"), requests_per_minute=2))
    with pytest.raises(openai.AuthenticationError):
        await gpt.embeddings.create(model="embed", input="abc")
    gpt.api_key = key
    with pytest.raises(openai.PermissionDeniedError):
        await gpt.embeddings.create(model="up-embed", input="abc")
    await gpt.embeddings.create(model="embed", input="abc")
    await gpt.completions.create(model="code", prompt="a", suffix="b", max_tokens=2)
    with pytest.raises(openai.RateLimitError):
        await gpt.completions.create(model="code", prompt="a")
    rows = (await edge.http.get("/monitor", headers={"authorization": f"Bearer {key}"})).json()["requests"]
    counts = [
        (row["model"], row["input_tokens"], row["output_tokens"]) for row in rows if row["input_tokens"]
    ]
    assert counts == [("code", 5, 2), ("embed", 3, 0)]


async def test_a_route_moves_a_completion_on_and_never_an_embedding(edge):
    moved = await edge.http.post("/v1/completions", json={"model": "either", "prompt": "a", "suffix": ""})
    assert moved.headers["x-trunkline-model"] == "code"
    kept = await edge.http.post("/v1/embeddings", json={"model": "vectors", "input": "a"})
    assert "`gone`" in error_of(kept, 502)["message"]


async def test_a_client_that_hangs_up_stops_its_prefill(edge, models, caplog):
    caplog.set_level(logging.INFO)
    backend, gate, entered = models["code"].backend, threading.Event(), threading.Event()
    forward = backend.forward
    backend.forward = lambda spans: (entered.set(), gate.wait(DEADLINE), forward(spans))
    body = {"model": "code", "prompt": "x" * 4000, "suffix": ""}
    asking = asyncio.create_task(edge.http.post("/v1/completions", json=body))
    await asyncio.to_thread(entered.wait, DEADLINE)
    asking.cancel()
    async with asyncio.timeout(DEADLINE):
        while not any("Generate cancelled" in line for line in caplog.messages):
            await asyncio.sleep(0.01)
    gate.set()
    usage = (await edge.http.post("/v1/completions", json=body)).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == backend.max_batch_tokens
