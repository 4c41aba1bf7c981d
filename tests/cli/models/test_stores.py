"""Finding the models that Ollama and LM Studio hold."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from bench.ports import free_port
from tests.cli.models.stores import LAYER, add_blob, add_to_ollama, manifest, write
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf
from trunkline_cli.models.model_commands import show_models
from trunkline_cli.models.wanted import wanted_models
from trunkline_inference.models import plans, stores
from trunkline_inference.models.hardware import Device, Hardware, Kind
from trunkline_inference.models.sources import HubSource
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import StartupError


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.delenv("LMSTUDIO_HOME")
    monkeypatch.setattr(stores, "_OLLAMA_SERVICE_STORES", ())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / ".ollama/models"


def contents():
    return {name: model.path.read_bytes() for name, model in stores.stored_models().items()}


def test_ollamas_models_have_its_names_in_both_of_its_layouts(ollama):
    add_to_ollama(ollama, "a:latest", model=b"old")
    write(ollama / "manifests/registry.ollama.ai/me/b/7b", manifest(ollama, model=b"b"))
    write(ollama / "manifests/hf.co/org/c/Q8_0", manifest(ollama, model=b"c"))
    child = add_blob(ollama, json.dumps(manifest(ollama, model=b"new")).encode())
    absent = {"runner": "mlx", "digest": f"sha256:{'0' * 64}"}
    write(ollama / "manifests-v2/ollama.com/library/a/latest", {"manifests": [absent, {"digest": child}]})
    assert contents() == {"a:latest": b"new", "me/b:7b": b"b", "hf.co/org/c:Q8_0": b"c"}


def test_what_cannot_run_alone_or_be_read_is_left_out_and_hides_nothing(ollama, tmp_path):
    add_to_ollama(ollama, "tuned:1", model=b"base", adapter=b"lora")
    add_to_ollama(ollama, "cloud:1")
    add_to_ollama(ollama, "\x1b\udcff:1", model=b"no name for a terminal or an API")
    add_to_ollama(ollama, "junk:1").write_text("{")
    add_to_ollama(ollama, "deep:1").write_text('{"layers":[' * 10**5)
    for name, digest in {"gone:1": f"sha256:{'0' * 64}", "out:1": str(write(tmp_path / "x", b"x"))}.items():
        write(add_to_ollama(ollama, name), {"layers": [{"mediaType": f"{LAYER}model", "digest": digest}]})
    add_to_ollama(ollama, "whole:1", model=b"whole")
    assert contents() == {"whole:1": b"whole"}


def test_a_name_brings_ollamas_blobs_and_sampling_unless_the_user_says_otherwise(ollama):
    parameters = b'{"temperature": 0.2, "top_k": -1, "repeat_penalty": 1.1, "stop": ["x"]}'
    add_to_ollama(ollama, "a:latest", model=b"GGUF a", projector=b"GGUF eyes", params=parameters)
    [model] = wanted_models(Config(), "a", None, print)
    assert (model.name, model.settings.sampling) == ("a", {"temperature": 0.2, "repetition_penalty": 1.1})
    plan = plans.make_plan(
        model.source, Hardware(Device(Kind.CPU, "CPU", None), ()), model.settings.projector
    )
    path = plans.download(plan)
    assert (path.read_bytes(), plan.projector_path(path).read_bytes()) == (b"GGUF a", b"GGUF eyes")
    own = ModelConfig("a:latest", temperature=0, projector=False)
    [model] = wanted_models(Config(models={"m": own}), None, None, print)
    assert (model.source, model.settings.temperature, model.settings.projector) == (path, 0, False)
    with pytest.raises(StartupError, match="must be a GGUF"):
        plans.local_files(write(ollama / "text", b"text"))


def test_lm_studios_folder_is_found_as_it_finds_it_and_spares_a_download(ollama, tmp_path, monkeypatch):
    def add(folder):
        write(folder / "org/repo/m-Q4_K_M.gguf", bytes(folder))
        assert contents() == {"org/repo:Q4_K_M": bytes(folder)}

    add(tmp_path / ".lmstudio/models")
    add(tmp_path / ".cache/lm-studio/models")
    write(tmp_path / ".lmstudio-home-pointer", bytes(tmp_path / "moved") + b"\n")
    add(tmp_path / "moved/models")
    monkeypatch.setenv("LMSTUDIO_HOME", str(tmp_path / "set"))
    add(tmp_path / "set/models")
    write(tmp_path / "set/settings.json", {"downloadsFolder": str(tmp_path / "disk")})
    write(tmp_path / "disk/org/repo/m-Q8_0-00001-of-00002.gguf", b"its second part is still to come")
    projector = write(tmp_path / "disk/org/repo/mmproj-model-f16.gguf", b"")
    add(tmp_path / "disk")
    [model] = wanted_models(Config(), "org/repo", None, print)
    assert (model.source.name, Path(model.settings.projector)) == ("m-Q4_K_M.gguf", projector)
    assert wanted_models(Config(), "org/repo:Q8_0", None, print)[0].source == HubSource("org/repo", "Q8_0")


def test_with_no_server_only_what_serve_would_run_is_listed(ollama, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    for name, metadata in {"good:1": {}, "towered:1": {"llama.vision.block_count": 1}}.items():
        write_tiny_gguf(tmp_path / "m.gguf", metadata=metadata)
        add_to_ollama(ollama, name, model=(tmp_path / "m.gguf").read_bytes())
    repo = tmp_path / "hub/models--org--awq"
    write(repo / "refs/main", b"0" * 40)
    config = {"quantization_config": {"quant_method": "awq"}}
    files = {
        "config.json": config,
        "model.safetensors": b"",
        "tokenizer.json": {},
        "chat_template.jinja": b"x",
    }
    for name, content in files.items():
        write(repo / "snapshots" / ("0" * 40) / name, content)
    show_models(Config(), f"http://127.0.0.1:{free_port()}")
    *_, titles, row, _, remark = capsys.readouterr().out.splitlines()
    assert (titles.split()[0], row.split()[:3]) == ("MODEL", ["good:1", "Ollama", "llama.cpp"])
    assert remark.startswith("2 more on disk cannot run here.")
