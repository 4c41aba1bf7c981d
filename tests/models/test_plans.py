import json
from pathlib import Path

import pytest

from trunkline_inference.models.engines import Engine
from trunkline_inference.models.hardware import Device, Hardware, Kind
from trunkline_inference.models.placement import Placement
from trunkline_inference.models.plans import fetch, make_plan
from trunkline_inference.models.recommended import RECOMMENDED, recommend
from trunkline_inference.models.sizes import GB
from trunkline_inference.models.sources import HubSource, parse_source
from trunkline_runtime.errors import StartupError

CPU = Device(Kind.CPU, "CPU", 16 * GB)
BIG, SMALL = Device(Kind.NVIDIA, "Big", 24 * GB, "GPU-0"), Device(Kind.NVIDIA, "Small", 8 * GB, "GPU-1")
NO_GPU, TWO_GPUS = Hardware(CPU, ()), Hardware(CPU, (BIG, SMALL))


def safetensors(folder, **config):
    (folder / "model.safetensors").write_bytes(bytes(16_000))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_plain_safetensors_are_quantized_only_without_a_gpu(tmp_path):
    on_gpu, on_cpu = (make_plan(safetensors(tmp_path), hardware) for hardware in (TWO_GPUS, NO_GPU))
    assert (on_gpu.engine, on_gpu.needs_quantizing) == (Engine.EXLLAMAV2, False)
    assert (on_cpu.engine, on_cpu.needs_quantizing) == (Engine.LLAMA_CPP, True)
    assert (on_gpu.loaded_size, on_cpu.loaded_size) == pytest.approx((16_000, 8_500), abs=5)


@pytest.mark.parametrize("method", ["exl2", "gptq"])
def test_gpu_formats_need_a_gpu(tmp_path, method):
    folder = safetensors(tmp_path, quantization_config={"quant_method": method})
    assert make_plan(folder, TWO_GPUS).engine is Engine.EXLLAMAV2
    with pytest.raises(StartupError, match=f"{method.upper()} weights run only on an NVIDIA GPU"):
        make_plan(folder, NO_GPU)


def test_any_part_of_a_gguf_or_its_folder_loads_the_first_part(tmp_path):
    parts = [tmp_path / f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
    for part in parts:
        part.write_bytes(b"GGUF")
    for source in (tmp_path, *parts):
        plan = make_plan(source, TWO_GPUS)
        assert (plan.engine, plan.size, fetch(plan, tmp_path)) == (Engine.LLAMA_CPP, 8, parts[0])


@pytest.mark.parametrize("text", [b"{", b"[]", b"\xff\xfe\xfd"])
def test_a_broken_config_is_named(tmp_path, text):
    (safetensors(tmp_path) / "config.json").write_bytes(text)
    with pytest.raises(StartupError, match=r"Cannot read .*config\.json"):
        make_plan(tmp_path, NO_GPU)


def test_each_gpu_worker_gets_its_own_gpu():
    placement = Placement(TWO_GPUS)
    assert placement.assign(Engine.EXLLAMAV2, 2) == [BIG, SMALL]
    assert placement.assign(Engine.LLAMA_CPP, 2) == [CPU, CPU]
    with pytest.raises(StartupError, match="GPU of its own"):
        placement.assign(Engine.EXLLAMAV2, 1)


def test_weights_must_fit_every_device_and_models_on_the_host_add_up():
    placement = Placement(TWO_GPUS)
    with pytest.raises(StartupError, match=r"10\.0 GB.*Small is 8\.0 GB"):
        placement.reserve([BIG, SMALL], 10 * GB)
    placement.reserve([CPU, CPU], 10 * GB)
    with pytest.raises(StartupError, match=r"CPU is 6\.0 GB"):
        placement.reserve([CPU], 10 * GB)


@pytest.mark.parametrize("kind", Kind)
def test_more_memory_never_gets_a_smaller_model_and_each_leaves_room(kind):
    rows = [recommend(Device(kind, "", gb * GB)) for gb in range(6, 100)]
    sizes = [row.download_gb for row in rows]
    assert sizes == sorted(sizes)
    assert all(size + 3 <= gb for gb, size in enumerate(sizes, start=6))
    assert set(rows) == {row for row in RECOMMENDED if row.kind is kind}
    assert recommend(Device(kind, "", None)) == rows[0]


@pytest.mark.parametrize("row", RECOMMENDED, ids=lambda row: row.source)
def test_the_docs_show_each_recommended_model(row):
    assert isinstance(parse_source(row.source), HubSource)
    memory = f"{row.min_memory_gb} GB" if row.min_memory_gb else "any"
    line = f"| {row.kind.value} | {memory} | `{row.source}` | {row.download_gb} GB | {row.engine.value} |"
    assert line in (Path(__file__).parents[2] / "docs/models.md").read_text()
