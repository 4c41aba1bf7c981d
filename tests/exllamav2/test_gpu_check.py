import dataclasses

import pytest

from bench.gpu_check import __main__ as command
from bench.gpu_check import carried_extension
from bench.gpu_check.cases import Case
from bench.gpu_check.checks import Suite
from bench.gpu_check.random_models import load_reference
from bench.gpu_check.speed import Workload
from bench.gpu_check.stock import StockEngine
from tests.exllamav2 import tiny
from tests.exllamav2.stand_in import CpuGpu
from tests.exllamav2.stock_stand_in import keep_stock_on_the_cpu
from trunkline_inference.backends.exllamav2 import extension, prerequisites

LLAMA = Case("Llama", "llama", "GPTQ", {"rms_norm_eps": 1e-6})
SHAPE = tiny.SHAPE | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
SUITE = Suite(
    limits=dataclasses.replace(tiny.LIMITS, max_rows=256, page_size=64),
    cases=[LLAMA],
    small_shape=SHAPE,
    tolerance=tiny.TOLERANCE,
    large_config=LLAMA.config(SHAPE),
    workloads=[Workload(2, 8, 2)],
    warm_up_steps=1,
    product_rows=[5],
)


@pytest.fixture
def run_command(monkeypatch, capsys):
    keep_stock_on_the_cpu(monkeypatch)
    monkeypatch.setattr(command, "Gpu", lambda: CpuGpu(num_processors=1))
    monkeypatch.setattr(extension, "gpu_capability", lambda: (9, 0))
    monkeypatch.setattr(prerequisites, "missing", list)
    monkeypatch.setattr("sys.argv", ["gpu-check"])

    def run(suite):
        monkeypatch.setattr(command, "SUITE", suite)
        with pytest.raises(SystemExit) as stop:
            command.main()
        return stop.value.code, capsys.readouterr().out

    return run


def test_the_whole_check_passes_on_the_stand_in(run_command):
    code, output = run_command(SUITE)
    assert not code, output
    assert "ok   matrix products" in output
    assert "('paint', {'colour': " in output
    assert [line.split()[2] for line in output.splitlines()[-3:-1]] == ["Trunkline", "stock"]


def test_wrong_logits_fail_the_check_and_the_rest_still_runs(run_command, monkeypatch):
    monkeypatch.setattr("bench.gpu_check.checks.logit_errors", lambda *_: [("eager", float("nan"))])
    for slow in ("_tool_call", "_products", "_write_large", "_time_ours", "_time_stock"):
        monkeypatch.setattr(command.Checks, slow, lambda _: "")
    code, output = run_command(SUITE)
    assert code
    assert "FAIL logits, Llama GPTQ" in output
    assert "ok   sampling" in output


def test_the_stock_baseline_computes_the_model_with_our_attention(tmp_path, monkeypatch):
    keep_stock_on_the_cpu(monkeypatch)
    engine = StockEngine(tiny.write(tmp_path, LLAMA), 512, CpuGpu())
    prompts = [list(range(20)), list(range(50, 57))]
    jobs = [engine.enqueue(prompt, 3) for prompt in prompts]
    while engine.generator.num_remaining_jobs():
        engine.generator.iterate()
    reference = load_reference(tmp_path / "dense")
    for job, prompt in zip(jobs, prompts, strict=True):
        written = job.sequences[0].sequence_ids.torch()
        likeliest = reference(written).logits[0, len(prompt) - 1 : -1].argmax(dim=1)
        assert written[0, len(prompt) :].tolist() == likeliest.tolist()
        assert len(likeliest) > 1


def test_a_built_extension_is_carried_to_the_next_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(extension, "is_installed", lambda: False)
    monkeypatch.setattr(
        extension,
        "_compile",
        lambda _, directory, log_path: (directory / "exllamav2_ext.so").write_text("code"),
    )
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "first"))
    assert carried_extension.prepare((9, 0), tmp_path / "none", tmp_path / "out").startswith("built")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "second"))
    assert carried_extension.prepare((9, 0), tmp_path / "out", None) == "unpacked"
    assert extension.find([(9, 0)]).read_text() == "code"
    assert carried_extension.prepare((8, 6), tmp_path / "out", None) == "built"
