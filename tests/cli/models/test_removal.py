"""`trunkline rm`, in a hub cache that another program uses too."""

import functools

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from trunkline_cli.models.removal import remove
from trunkline_inference.models import hub as hub_client
from trunkline_inference.models.sources import parse_source
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError

GGUFS = {name: name.encode() for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf")}
fetch_as_another = functools.partial(huggingface_hub.hf_hub_download, "org/repo")


@pytest.fixture
def cache(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    hub.branches["main"] = dict(GGUFS)
    return tmp_path / "hub/models--org--repo"


def pull(text):
    hub_client.download(source := parse_source(text), hub_client.list_files(source))


def rm(cache, text):
    """Returns the files that are left."""
    remove(Config(state_dir=str(cache.parent / "state")), [text])
    return sorted(file.name for file in cache.glob("snapshots/*/*") if file.exists())


def test_a_projector_goes_with_the_last_model_that_needs_it(cache):
    pull("org/repo")
    pull("org/repo:Q8_0")
    assert rm(cache, "https://huggingface.co/org/repo") == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    assert len(list(cache.glob("blobs/*"))) == 2
    with pytest.raises(StartupError, match="is not downloaded"):
        rm(cache, "org/repo:Q4_K_M")
    assert (rm(cache, "org/repo:Q8_0"), cache.exists()) == ([], False)


def test_what_another_program_fetched_before_or_since_stays(cache):
    fetch_as_another("mmproj-F16.gguf")
    pull("org/repo")
    assert rm(cache, "org/repo") == ["mmproj-F16.gguf"]
    pull("org/repo")
    fetch_as_another("m-Q4_K_M.gguf", force_download=True)
    pull("org/repo")
    with pytest.raises(StartupError, match="did not download org/repo"):
        rm(cache, "org/repo")
    assert len(list(cache.glob("blobs/*"))) == 2


def test_content_that_another_programs_branch_shares_stays(cache, hub):
    hub.branches["other"] = GGUFS
    pull("org/repo")
    fetch_as_another("m-Q4_K_M.gguf", revision="other")
    assert rm(cache, "org/repo") == ["m-Q4_K_M.gguf"]


def test_small_files_stay_with_anothers_weights_and_a_users_file_is_never_touched(cache, hub, tmp_path):
    hub.branches["main"] = {"config.json": b"{}", "model.safetensors": b"w", "tokenizer.json": b"t"}
    fetch_as_another("model.safetensors")
    pull("org/repo")
    (mine := tmp_path / "mine.gguf").touch()
    for name in ("org/repo", str(mine)):
        with pytest.raises(StartupError, match="did not download"):
            rm(cache, name)
    assert (len(list(cache.glob("snapshots/*/*"))), mine.exists()) == (3, True)
