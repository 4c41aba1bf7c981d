"""Runs `scripts/gpu-check` at toy size, on the CPU stand-ins."""

import json

import pytest

from bench.gpu_check import __main__ as command
from bench.gpu_check import carried_materials
from bench.gpu_check.random_models import write_tokenizer
from bench.replay import materials
from tests.support.cpu_gpu import Untimed
from trunkline_inference.backends.cuda import extension
from trunkline_inference.model_folder import read_chat_template


def command_runner(engine, suite, monkeypatch, capsys, folder):
    """Gives a function of the options, and of the number of GPUs."""
    monkeypatch.setattr(command, "Gpu", lambda index=0: Untimed(8 << 30, num_processors=1))
    monkeypatch.setitem(command.SUITES, engine, suite)
    monkeypatch.setattr(command, "CARRIED", folder / "carried")
    monkeypatch.setattr(command, "MAX_SECONDS", float("inf"))
    monkeypatch.setattr(command.PREREQUISITES[engine], "missing", list)
    monkeypatch.setattr(materials, "WORKLOADS", folder / "absent")

    def run(*options, num_gpus=1):
        """The verdict, and the checks of the JSON file."""
        monkeypatch.setattr(extension, "gpu_capabilities", lambda: [(9, 0)] * num_gpus)
        monkeypatch.setattr(
            "sys.argv", ["gpu-check", "--engine", engine, "--out", str(folder / "out"), *options]
        )
        with pytest.raises(SystemExit) as stop:
            command.main()
        verdict = capsys.readouterr().out.splitlines()[-1]
        assert bool(stop.value.code) == (verdict != "PASSED")
        return verdict, json.loads((folder / "out/gpu-check.json").read_text())["checks"]

    return run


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
