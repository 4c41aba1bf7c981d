import pytest

from tests.inference.backends.llama_cpp.tiny_gguf import TOKENS, write_tiny_gguf
from tests.inference.models.fakes import write_nvidia_smi
from trunkline_cli.models.preparation import prepare
from trunkline_cli.models.wanted import WantedModel
from trunkline_inference.models import engines
from trunkline_inference.models.memory_estimate import MemoryEstimate
from trunkline_inference.models.placement import Resident, make_room
from trunkline_inference.models.shapes import read_shape
from trunkline_runtime.config import Config, ModelConfig


@pytest.mark.parametrize(
    ("metadata", "num_gpus", "gpus", "is_on_gpu"),
    [
        ({"llama.pooling_type": 3}, 1, (), False),
        ({"tokenizer.chat_template": None}, 1, (), False),
        ({"llama.pooling_type": 3}, 2, (), True),
        ({"llama.pooling_type": 3}, 1, (0,), True),
    ],
)
def test_a_model_that_cannot_chat_leaves_the_agents_its_gpu(
    tmp_path, monkeypatch, metadata, num_gpus, gpus, is_on_gpu
):
    write_nvidia_smi(tmp_path / "bin", *[24_000] * num_gpus)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(engines, "missing", lambda *_: [])
    monkeypatch.setattr(engines, "install", lambda *_: None)
    wanted = [
        WantedModel("agent", write_tiny_gguf(tmp_path / "a.gguf"), ModelConfig()),
        WantedModel(
            "editor", write_tiny_gguf(tmp_path / "h.gguf", metadata=metadata), ModelConfig(gpus=gpus)
        ),
    ]
    agent, editor = prepare(wanted, 1, Config(), print)
    resident = Resident("agent", agent.demand, agent.demand.device_sets[:1])
    [[device]], evicted = make_room(editor.demand, [resident], 2**34)
    assert resident.device_sets[0][0].cuda_id
    assert (bool(device.cuda_id), editor.launch.settings.gpu_layers != 0) == (is_on_gpu, is_on_gpu)
    assert bool(evicted) == bool(gpus)


def test_an_embedding_models_estimate_counts_the_logits_that_llama_cpp_keeps(tmp_path):
    shapes = [
        read_shape(
            write_tiny_gguf(tmp_path / "m.gguf", context=8192, metadata={"llama.pooling_type": pooling})
        )
        for pooling in (None, 1)
    ]
    chat, embedding = (MemoryEstimate(engines.Engine.LLAMA_CPP, 0, shape) for shape in shapes)
    assert embedding.contexts == [2048]
    assert embedding.host_bytes(2048, 1) - chat.host_bytes(2048, 1) == 4 * 2048 * len(TOKENS)
