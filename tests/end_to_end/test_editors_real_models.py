"""Real models through OpenAI's SDK: on `trunkline serve`, and on llama.cpp's server as its upstream."""

import contextlib

import numpy as np
import openai
import pytest

from bench.cpu import servers
from bench.servers import trunkline_serve
from tests.support.real_model import GRANITE, MINILM, real_model_gguf

TEXTS = ["How do I sort a list?", "def naïve_sort(items):\n\treturn sorted(items)  # 日本", "word " * 510]
# The start of the first text's vector from transformers, in FP32, with mean pooling.
REFERENCE = [0.0284, 0.0221, -0.0067, -0.0142, 0.0051, 0.0142]
# The SDK calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def port():
    with contextlib.ExitStack() as stack:
        config = f'state_dir = "state"\n[models.embed]\nsource = "{MINILM}"\n'
        config += f'[models.code]\nsource = "{real_model_gguf(GRANITE)}"\ncontext = 1024\n'
        for name, source, flags in [
            ("embed", MINILM, {"embedding": True}),
            ("code", GRANITE, {"n_ctx": 512}),
        ]:
            one_thread = {"cpuparams.n_threads": 1, "cpuparams_batch.n_threads": 1, "warmup": False}
            peer, _ = stack.enter_context(servers.peer(real_model_gguf(source), flags | one_thread))
            config += f'[upstreams.{name}]\nkind = "chat"\nbase_url = "http://127.0.0.1:{peer}/v1"\n'
            config += f'models = ["peer-{name}"]\n'
        yield stack.enter_context(trunkline_serve(config))[0]


@pytest.fixture
def client(port):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
        yield client


def states(client):
    listed = client.get(str(client.base_url.join("/local-models")), cast_to=object)
    return {model["name"]: model["state"] for model in listed["models"]}


def test_embeddings_agree_with_llama_cpps_server_and_with_transformers(client):
    for options in ({"dimensions": 64}, {}):
        ours, peers = (
            client.embeddings.create(model=name, input=TEXTS, **options) for name in ("embed", "peer-embed")
        )
        vectors = [np.array([entry.embedding for entry in answer.data]) for answer in (ours, peers)]
        assert np.allclose(np.sum(vectors[0] * vectors[1], axis=1), 1, atol=1e-3)
        assert ours.usage == peers.usage
    assert np.allclose(vectors[0][0, : len(REFERENCE)], REFERENCE, atol=0.004)
    for name in ("embed", "peer-embed"):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.embeddings.create(model=name, input="word " * 511)
        assert refusal.value.code == "context_length_exceeded"


def test_granite_fills_in_the_middle_and_stays_loaded_beside_the_embedding_model(client):
    with pytest.raises(openai.BadRequestError, match="makes no embeddings"):
        client.embeddings.create(model="code", input="a")
    assert states(client)["code"] == "unloaded"
    gap = {"prompt": "import", "suffix": "\n\nprint(shutil.which('ls'))\n", "temperature": 0, "max_tokens": 6}
    ours, peers = (client.completions.create(model=name, **gap) for name in ("code", "peer-code"))
    # Only the suffix names that module.
    assert "shutil" in ours.choices[0].text and "shutil" in peers.choices[0].text
    assert ours.usage.prompt_tokens == peers.usage.prompt_tokens
    assert states(client).items() >= {"embed": "loaded", "code": "loaded"}.items()
