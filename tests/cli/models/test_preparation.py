"""From a configuration to the devices of each worker, on GPUs that only nvidia-smi's stand-in knows."""

import json

import pytest

from tests.inference.models.fakes import write_nvidia_smi
from trunkline_cli.models.preparation import prepare
from trunkline_cli.models.wanted import WantedModel
from trunkline_cli.serve.supervisor import Commands
from trunkline_cli.serve.switching.workers import worker_services
from trunkline_inference.backends.cuda.extension import Extension
from trunkline_inference.models import engines
from trunkline_runtime.config import Config, ModelConfig

CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "quantization_config": {"quant_method": "exl3"},
    "num_hidden_layers": 32,
    "num_attention_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}


@pytest.mark.parametrize(
    ("weight_gb", "gpus", "visible"),
    [(16, (), "GPU-2abc"), (28, (), "GPU-2abc,GPU-0abc"), (1, (0, 2), "GPU-0abc,GPU-2abc")],
)
def test_a_worker_sees_its_own_gpus_and_never_one_that_is_too_old(
    tmp_path, monkeypatch, weight_gb, gpus, visible
):
    write_nvidia_smi(tmp_path / "bin", 16_000, 20_000, 24_000)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(engines, "missing", lambda _, gpu: ["It is too old."] if gpu.index == "1" else [])
    monkeypatch.setattr(Extension, "is_installed", lambda _: True)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(weight_gb * 10**9)
    [model] = prepare([WantedModel("m", tmp_path, ModelConfig(gpus=gpus))], 1, Config(), print)
    [worker] = worker_services(Commands(tmp_path, Config()), model, model.demand.device_sets[:1], 1)
    assert worker.environment == {"CUDA_VISIBLE_DEVICES": visible}
    assert (model.expected_description.engine, model.expected_description.context) == ("ExLlamaV3", 40_960)
