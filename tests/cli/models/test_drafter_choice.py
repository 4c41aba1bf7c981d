"""Which drafter a model gets, on GPUs that only nvidia-smi's stand-in knows."""

import asyncio
import json

import msgspec
import pytest

from tests.cli.processes import only_message, run
from tests.inference.backends.llama_cpp.tiny_drafter import write_tiny_drafter
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf
from tests.inference.models.fakes import write_nvidia_smi
from trunkline_cli.models.launches import Launch
from trunkline_cli.models.preparation import prepare
from trunkline_cli.models.wanted import WantedModel
from trunkline_cli.serve.supervisor import Commands
from trunkline_cli.serve.switching import workers
from trunkline_inference.backends.cuda.extension import Extension
from trunkline_inference.core.loaded_model import DRAFTER_WORKING_BYTES
from trunkline_inference.models import engines, hub
from trunkline_inference.models.recommended import RECOMMENDED
from trunkline_inference.models.sources import parse_source
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.config.models import complete_models
from trunkline_runtime.errors import StartupError

BEST = RECOMMENDED[0]
SHARED = {"hidden_size": 5120, "vocab_size": 248_320, "quantization_config": {"quant_method": "exl3"}}
MODEL = SHARED | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 262_144,
}
OWN = {"block_size": 8, "mask_token_id": 248_070, "target_layer_ids": [5, 19, 33, 47, 61]}
DRAFTER = SHARED | {
    "architectures": ["DFlash2DraftModel"],
    "num_hidden_layers": 5,
    "num_target_layers": 64,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "dflash_config": OWN,
}


def write(folder, config, gb):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as sparse:
        sparse.truncate(int(gb * 10**9))
    return folder


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    """Prepares the best recommended model. Folders stand in for the hub's repositories."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(engines, "missing", lambda *_: [])
    monkeypatch.setattr(Extension, "is_installed", lambda _: True)

    def folder(source):
        return tmp_path / ("model" if str(source) == BEST.source else "drafter")

    def download(source, _files):
        if folder(source).name in prepared.unreachable:
            raise StartupError("The connection failed.")
        prepared.downloads.append(folder(source).name)
        return folder(source)

    monkeypatch.setattr(hub, "list_files", lambda s: {f.name: f.stat().st_size for f in folder(s).iterdir()})
    monkeypatch.setattr(hub, "download_small", lambda source, name: folder(source) / name)
    monkeypatch.setattr(hub, "missing_bytes", lambda *_: 1)
    monkeypatch.setattr(hub, "download", download)

    def prepared(free_mib=(24_000,), model=MODEL, drafter=DRAFTER, **settings):
        write_nvidia_smi(tmp_path / "bin", *free_mib)
        write(tmp_path / "model", model, 13.3), write(tmp_path / "drafter", drafter, 1.3)
        wanted = WantedModel("m", parse_source(BEST.source), ModelConfig(**settings))
        return prepare([wanted], 1, Config(), print)[0]

    prepared.unreachable, prepared.downloads = [], []
    return prepared


@pytest.mark.parametrize(
    ("given", "has_drafter"),
    [
        ({"free_mib": [23_700]}, True),
        ({"free_mib": [22_000]}, False),
        ({"free_mib": [22_000, 22_000]}, False),
        ({"free_mib": [22_000], "cache_bits": 8}, True),
        ({"free_mib": [22_000], "draft": True}, True),
        ({"free_mib": [12_000, 20_000], "gpus": (0, 1), "cache_bits": 4}, True),
        ({"free_mib": [32_000], "draft": False}, False),
        ({"free_mib": [32_000], "context": 215_000}, False),
    ],
)
def test_a_recommended_model_gets_its_drafter_where_that_leaves_the_context(prepared, given, has_drafter):
    model = prepared(**given)
    launch = msgspec.json.decode(msgspec.json.encode(model.launch), type=Launch)
    assert bool(launch.drafter) == ("drafter" in prepared.downloads) == has_drafter
    assert (model.expected_description.context >= 65_536) == (given.get("draft") is not True)


@pytest.mark.parametrize("fault", ["download", "config"])
def test_a_default_drafter_that_fails_leaves_the_model_serving(prepared, capsys, fault):
    prepared.unreachable += ["drafter"] * (fault == "download")
    model = prepared([32_000], drafter=DRAFTER if fault == "download" else {})
    assert (model.launch.drafter, prepared.downloads) == (None, ["model"])
    assert "m runs without its drafter r0b0tlab/" in capsys.readouterr().out


@pytest.mark.parametrize("draft", [None, True])
async def test_a_worker_that_a_default_drafter_kills_is_started_without_it(
    prepared, tmp_path, monkeypatch, draft
):
    async def describe(_address):
        return None

    def command(_self, _inference, listen, launch):
        """This worker dies unless it has no drafter."""
        script = 'case $2 in *\'"drafter":null\'*) : >"$1"; exec /bin/sleep 99;; *) exit 3;; esac'
        return ["/bin/sh", "-c", script, "worker", listen.removeprefix("--listen=unix:"), launch]

    monkeypatch.setattr(workers, "_describe", describe)
    monkeypatch.setattr(Commands, "trunkline", command)
    model, ready = prepared([32_000], draft=draft), asyncio.Event()
    services = workers.worker_services(Commands(tmp_path, Config()), model, model.demand.device_sets, 1)
    running = asyncio.create_task(workers.ModelWorkers(services, lambda _: ready.set()).run())
    if not draft:
        await asyncio.wait_for(ready.wait(), 60)
        running.cancel()
    with pytest.raises(StartupError if draft else asyncio.CancelledError):
        await running


def test_a_named_drafter_that_cannot_be_downloaded_is_an_error(prepared):
    prepared.unreachable.append("drafter")
    with pytest.raises(StartupError, match=r"run m\. Its drafter org/drafter cannot be used\. The conn"):
        prepared(draft="org/drafter")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "must name a DFlash or DFlash2 drafter"),
        ({"hidden_size": 4096}, "`hidden_size` of 4096, and the model's is 5120"),
        ({"vocab_size": 151_936}, "`vocab_size` of 151936"),
        ({"num_target_layers": 48}, "`num_hidden_layers` of 48"),
        ({"dflash_config": OWN | {"target_layer_ids": [64]}}, "reads layer 64"),
        (
            {"architectures": ["DFlashDraftModel"], "dflash_config": OWN | {"target_layer_ids": [63]}},
            "layer 64",
        ),
        ({"dflash_config": OWN | {"mask_token_id": 248_320}}, "mask token"),
        ({"dflash_config": OWN | {"block_size": 32}}, "`block_size` is 32"),
        ({"dflash_config": None}, "missing required field `block_size`"),
        ({"quantization_config": {"quant_method": "gptq"}}, "EXL3 or unquantized, not GPTQ"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_before_any_weights_are_downloaded(prepared, change, message):
    with pytest.raises(StartupError, match=message):
        prepared(drafter=DRAFTER | change, draft="org/drafter")
    assert prepared.downloads == []


def test_a_drafters_folder_is_relative_to_the_configuration(tmp_path):
    (tmp_path / "drafter").mkdir()
    models = {name: ModelConfig(source="org/repo", draft=name) for name in ("drafter", "org/drafter")}
    drafts = [model.draft for model in complete_models(models, tmp_path).values()]
    assert drafts == [str(tmp_path / "drafter"), "org/drafter"]


def test_pull_gets_the_drafter_too_and_llama_cpp_takes_only_a_gguf(env, hub, programs, tmp_path):
    hub.branches["main"] = {"config.json": json.dumps(DRAFTER).encode(), "model.safetensors": b"weights"}
    write(tmp_path / "exl3", MODEL, 0), (tmp_path / "model.gguf").touch()
    write_nvidia_smi(programs, 24_000)
    entries = {"a": "exl3", "b": "model.gguf"}.items()
    config = tmp_path / "config.toml"
    config.write_text("".join(f'[models.{n}]\nsource = "{s}"\ndraft = "org/repo"\n' for n, s in entries))
    result = run(["pull", f"--config={config}"], env | {"CUDA_VISIBLE_DEVICES": "0"})
    assert "a is ready" in result.stdout and "model.safetensors" in hub.downloads
    assert "On llama.cpp a drafter must be a GGUF, not EXL3" in only_message(result)


def test_a_gguf_gets_its_drafter_from_the_hub_and_memory_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(engines, "missing", lambda *_: [])
    monkeypatch.setattr(hub, "list_files", lambda _: {"d.gguf": 10**6})
    monkeypatch.setattr(hub, "missing_bytes", lambda *_: 0)
    monkeypatch.setattr(hub, "download", lambda *_: tmp_path)
    model, drafter = write_tiny_gguf(tmp_path / "m.gguf"), write_tiny_drafter(tmp_path / "d.gguf")

    def prepare_with(draft):
        wanted = WantedModel("m", model, ModelConfig(source=str(model), draft=draft))
        return prepare([wanted], 1, Config(), print)[0]

    plain, drafting = prepare_with(None), prepare_with("org/drafter")
    assert (plain.launch.drafter, drafting.launch.drafter) == (None, str(drafter))
    assert drafting.demand.host_bytes > plain.demand.host_bytes + 10**6 + DRAFTER_WORKING_BYTES
    write_tiny_drafter(drafter, metadata={"dflash.target_layers": [9]})
    with pytest.raises(StartupError, match=r"Cannot run m\. The drafter was made for another model"):
        prepare_with(str(drafter))
