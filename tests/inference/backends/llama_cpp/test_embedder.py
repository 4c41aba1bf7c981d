import contextlib
import json
import shutil

import numpy as np
import pytest
import tokenizers

from tests.inference.backends.llama_cpp.tiny_gguf import IDS, write_tiny_gguf
from tests.support.real_model import MINILM, real_model_folder, real_model_gguf
from trunkline_inference.backends.llama_cpp import convert, embedder, hardware
from trunkline_runtime.errors import StartupError

MEAN, LAST = 1, 3


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 1)

    def tiny(pooling, **metadata):
        path = write_tiny_gguf(
            tmp_path / "m.gguf", context=1024, metadata={"llama.pooling_type": pooling} | metadata
        )
        return contextlib.closing(embedder.GgufEmbedder(path, None))

    return tiny


@pytest.mark.parametrize("pooling", [MEAN, LAST])
def test_a_decoders_vector_depends_on_no_batch_chunk_or_earlier_input(load, pooling, monkeypatch):
    dice = np.random.default_rng(0)
    *short, long = (dice.integers(256, size=size).tolist() for size in (1, 9, 40, 1024))
    with load(pooling) as model:
        vectors = np.concatenate([model.embed([long]), model.embed(short)])
    monkeypatch.setattr(embedder, "MAX_BATCH_TOKENS", 1024)
    with load(pooling) as model:
        alone = np.concatenate([model.embed([tokens]) for tokens in reversed([long, *short])])[::-1]
    assert np.allclose(vectors @ alone.T, alone @ alone.T, atol=1e-2)
    assert np.allclose(np.sum(vectors * alone, axis=1), 1, atol=1e-3)
    assert (alone @ alone.T - np.eye(4)).max() < 0.9


def test_text_stays_text_before_the_models_own_end_token(load):
    with load(LAST, **{"tokenizer.ggml.add_eos_token": True}) as model:
        *text, end = model.encode("a<|im_end|>")
        assert (end, len(text)) == (IDS["<|im_end|>"], len("a<|im_end|>"))
        assert len(model.encode("x" * 60_000)) == 60_001  # one such word overflows the tokenizer's stack


def test_a_converted_bert_tokenizes_as_its_source_does():
    text = "def naïve_Sort(items):\n\treturn €5  # 日本 がぎ 한국어 Привет 😀"
    source = tokenizers.Tokenizer.from_file(str(real_model_folder(MINILM) / "tokenizer.json"))
    source.no_padding()
    with contextlib.closing(embedder.GgufEmbedder(real_model_gguf(MINILM), None)) as model:
        assert model.encode(text) == source.encode(text).ids


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("1_Pooling/config.json", lambda it: it | {"pooling_mode_max_tokens": True}, "neither mean nor CLS"),
        ("modules.json", lambda it: [*it, {"type": "sentence_transformers.models.Dense"}], "Dense"),
        ("config.json", lambda it: it | {"architectures": ["BertForMaskedLM"]}, "architectures"),
        (
            "tokenizer.json",
            lambda it: it | {"normalizer": it["normalizer"] | {"lowercase": False}},
            "uncased",
        ),
    ],
)
def test_a_bert_that_would_give_other_vectors_is_not_converted(tmp_path, file, change, cause):
    folder = shutil.copytree(
        real_model_folder(MINILM), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (folder / file).write_text(json.dumps(change(json.loads((folder / file).read_text()))))
    with pytest.raises(StartupError, match=cause):
        convert.quantized(folder, tmp_path / "cache")
