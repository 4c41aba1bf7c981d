import dataclasses
import json

import pytest

from bench.gpu_check import __main__ as command
from bench.gpu_check import carried_extension, carried_materials
from bench.gpu_check.checks import STEPS, Checks, Suite
from bench.gpu_check.random_models import write_tokenizer
from bench.gpu_check.speed import Sizes
from bench.replay import materials
from bench.replay.race import Rules
from tests.exllamav2 import tiny
from tests.exllamav2.stand_in import CpuGpu
from tests.exllamav2.stock_stand_in import keep_stock_on_the_cpu
from trunkline_inference.backend import SamplingSettings
from trunkline_inference.backends.exllamav2 import extension, prerequisites
from trunkline_inference.model_folder import read_chat_template

LIMITS = dataclasses.replace(tiny.LIMITS, max_rows=256, page_size=64, buckets=(8,))
SUITE = Suite(
    rules=Rules(LIMITS, agent_counts=[1], ngrams=[], warm_up_tokens=1),
    cases=[tiny.QWEN3],
    small_shape=tiny.SMALLEST,
    tolerance=tiny.TOLERANCE,
    large_config=tiny.QWEN3.config(tiny.SMALLEST),
    sizes=Sizes(decode_tokens=3, prefill_tokens=300, probe_bytes=1024),
    samplings=[SamplingSettings(0.6, 20, 0.95)],
    product_rows=[5],
    long_context=300,
)


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    keep_stock_on_the_cpu(monkeypatch)
    monkeypatch.setattr(command, "Gpu", lambda: CpuGpu(num_processors=1))
    monkeypatch.setattr(command, "SUITE", SUITE)
    monkeypatch.setattr(command, "CARRIED", tmp_path / "carried")
    monkeypatch.setattr(command, "MAX_SECONDS", float("inf"))
    monkeypatch.setattr(extension, "gpu_capability", lambda: (9, 0))
    monkeypatch.setattr(prerequisites, "missing", list)
    monkeypatch.setattr(materials, "WORKLOADS", tmp_path / "absent")

    def run(*options):
        """The verdict, and the checks of the JSON file."""
        monkeypatch.setattr("sys.argv", ["gpu-check", "--out", str(tmp_path / "out"), *options])
        with pytest.raises(SystemExit) as stop:
            command.main()
        verdict = capsys.readouterr().out.splitlines()[-1]
        assert bool(stop.value.code) == (verdict != "PASSED")
        return verdict, json.loads((tmp_path / "out/gpu-check.json").read_text())["checks"]

    return run


def outcomes(checks):
    return {name: check["outcome"] for name, check in checks.items()}


def carry_a_recording(folder):
    write_tokenizer(source := folder / "source", {"vocab_size": 280})
    (source / "template.jinja").write_text(read_chat_template(source))
    (source / "runs").mkdir()
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi"}]
    (source / "runs/run.json").write_text(json.dumps({"messages": messages}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(materials, "WORKLOADS", source / "runs")
        patch.setattr(materials, "TEMPLATE", source / "template.jinja")
        patch.setattr(materials, "tokenizer_folder", lambda: source)
        carried_materials.gather(folder / "carried")


def test_the_whole_check_passes_on_the_stand_in(run_command, tmp_path):
    carry_a_recording(tmp_path)
    verdict, checks = run_command()
    assert verdict == "PASSED", [check["result"] for check in checks.values() if check["outcome"] != "ok"]
    assert [name.partition(",")[0] for name in checks] == ["extension", *STEPS]
    results = {name: check["result"] for name, check in checks.items()}
    assert "('paint', {'colour': " in results["tool-call"]
    assert (
        0 < results["cache"]["8"]["against the FP16 cache"] < results["cache"]["4"]["against the FP16 cache"]
    )
    assert results["speed"]["decode_passes"] == SUITE.sizes.decode_tokens
    assert results["speed"]["prefill_tokens"] > SUITE.sizes.prefill_tokens
    assert results["replay"]["agents"]["1"]["runs"]["stock"]["output_tokens"] == len("Hi") + 1


def test_wrong_logits_fail_the_check_and_the_other_chosen_steps_still_run(run_command, monkeypatch):
    monkeypatch.setattr("bench.gpu_check.checks.logit_errors", lambda *_: [("eager", float("nan"))])
    verdict, checks = run_command("--only", "sampling", "--only", "logits")
    assert verdict == "FAILED"
    assert outcomes(checks) == {"extension": "ok", "logits, Qwen3 GPTQ": "FAIL", "sampling": "ok"}


def test_a_step_that_would_end_too_late_is_left_out_and_the_check_does_not_pass(run_command, monkeypatch):
    monkeypatch.setattr(command, "MAX_SECONDS", 0)
    monkeypatch.setattr(Checks, "of_step", None)
    verdict, checks = run_command()
    assert verdict == "INCOMPLETE"
    assert outcomes(checks) == {"extension": "ok"} | dict.fromkeys(STEPS, "skip")


def test_a_replay_without_recordings_says_how_to_bring_them(run_command):
    verdict, checks = run_command("--only", "replay")
    assert verdict == "INCOMPLETE"
    assert "--prepare" in checks["replay"]["result"]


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
