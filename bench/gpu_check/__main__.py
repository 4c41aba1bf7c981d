"""Checks the ExLlamaV2 engine on this machine's first GPU."""

import argparse
import dataclasses
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from bench.gpu_check import carried_extension
from bench.gpu_check.cases import CASES
from bench.gpu_check.checks import STEPS, Checks, Suite
from bench.gpu_check.report import Report, Skipped
from bench.replay.command import positive
from bench.replay.race import Rules
from bench.replay.staging import QWEN3_8B
from trunkline_inference.backends.exllamav2 import extension, prerequisites
from trunkline_inference.backends.exllamav2.gpu import Gpu

CARRIED = Path(__file__).resolve().parents[2] / ".gpu-check"
# Ten minutes, less the time to unpack the wheels and some to spare.
MAX_SECONDS = 570

SUITE = Suite(
    rules=Rules(ngrams=Rules.ngrams[:2]),
    cases=CASES,
    small_shape={
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 1000,
        "max_position_embeddings": 2048,
    },
    # The extension adds up its products in FP16.
    tolerance=0.08,
    large_config=QWEN3_8B,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__, epilog="See docs/gpu.md.")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="gets gpu-check.json and the extension")
    parser.add_argument("--only", choices=STEPS, action="append", help="run this step; may be repeated")
    parser.add_argument("--turns", metavar="N", type=positive, default=SUITE.turns, help="of each recording")
    arguments = parser.parse_args()
    if (capability := extension.gpu_capability()) is None:
        sys.exit("\n".join(prerequisites.missing()))
    machine = f"{Gpu().name}, torch {torch.__version__}, Python {sys.version.split()[0]}"
    report = Report(machine, arguments.out and arguments.out / "gpu-check.json")
    report.attempt("extension", lambda: carried_extension.prepare(capability, CARRIED, arguments.out))
    if absent := prerequisites.missing():
        sys.exit("\n".join(absent))
    if report.verdict == "PASSED":
        with tempfile.TemporaryDirectory() as directory:
            checks = Checks(Gpu, dataclasses.replace(SUITE, turns=arguments.turns), Path(directory), CARRIED)
            _run(checks, arguments.only, report)
    print(report.verdict)
    sys.exit(report.verdict != "PASSED")


def _run(checks: Checks, only: list[str] | None, report: Report) -> None:
    def leave_out() -> None:
        raise Skipped("It would end past ten minutes. Run it with --only.")

    for step, estimate in STEPS.items():
        if only and step not in only:
            continue
        if not only and time.time() - psutil.Process().create_time() + estimate > MAX_SECONDS:
            report.attempt(step, leave_out)
            continue
        for name, check in checks.of_step(step).items():
            report.attempt(name, check)


if __name__ == "__main__":
    main()
