"""A cache that another program filled, which has no listing of the repository."""

import pytest
from huggingface_hub import constants

from trunkline_inference.models import hub
from trunkline_inference.models.sources import parse_source
from trunkline_runtime.errors import StartupError

COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SAFETENSORS = [*SHARDS, "config.json", "tokenizer.json", "chat_template.jinja"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--org--repo"
    (snapshot := repo / "snapshots" / COMMIT).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)

    def cache(names):
        for name in names:
            (snapshot / name).write_text("{}")
        return snapshot

    return cache


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("org/repo", SAFETENSORS),
        (f"org/repo@{COMMIT}", SAFETENSORS),
        ("org/repo:Q8_0", ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]),
        ("org/repo", ["m-mxfp4.gguf"]),
    ],
)
def test_a_whole_model_is_used_offline(cache, text, names):
    snapshot, source = cache(names), parse_source(text)
    files = hub.list_files(source)
    assert (sorted(files), hub.missing_bytes(source, files)) == (sorted(names), 0)
    assert hub.download(source, files) == snapshot


@pytest.mark.parametrize("absent", SAFETENSORS)
def test_part_of_a_model_is_not_taken_for_all_of_it(cache, absent):
    cache(set(SAFETENSORS) - {absent})
    assert list(hub.cached_models()) == []
    with pytest.raises(StartupError, match="not downloaded yet"):
        hub.list_files(parse_source("org/repo"))


def test_another_quantization_does_not_stand_in_for_the_one_that_is_named(cache):
    cache(["m-Q8_0.gguf"])
    with pytest.raises(StartupError, match="not downloaded yet"):
        hub.list_files(parse_source("org/repo:Q4_K_M"))


@pytest.mark.parametrize("shards", [[], SHARDS[:1]])
def test_an_added_tensor_file_does_not_stand_in_for_a_shard(cache, shards):
    cache([*shards, "ngram_embedding.safetensors", *SAFETENSORS[2:]])
    assert list(hub.cached_models()) == []
