"""Checks an ExLlama engine, and llama.cpp's CUDA build, on this machine's GPUs."""

import argparse
import dataclasses
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch

from bench.gpu_check import carried_extension
from bench.gpu_check.checks import Checks
from bench.gpu_check.report import Report, Skipped
from bench.gpu_check.suites import SUITES
from bench.replay.command import PREREQUISITES, positive
from trunkline_inference.backends.cuda import extension
from trunkline_inference.backends.cuda.gpu import Gpu

CARRIED = Path(__file__).resolve().parents[2] / ".gpu-check"
# Ten minutes, less the time to unpack the wheels and some to spare.
MAX_SECONDS = 570


def main() -> None:
    arguments = _parse()
    suite = dataclasses.replace(SUITES[arguments.engine], turns=arguments.turns)
    missing = PREREQUISITES[arguments.engine].missing
    if not (capabilities := extension.gpu_capabilities()):
        sys.exit("\n".join(missing()))
    machine = f"{Gpu().name}, torch {torch.__version__}, Python {sys.version.split()[0]}"
    report = Report(machine, arguments.out and arguments.out / "gpu-check.json")
    report.attempt(
        "extension", lambda: carried_extension.prepare(suite.extension, capabilities, CARRIED, arguments.out)
    )
    if absent := missing():
        sys.exit("\n".join(absent))
    if report.verdict == "PASSED":
        with tempfile.TemporaryDirectory() as directory:
            checks = Checks(Gpu, len(capabilities), suite, Path(directory), CARRIED)
            _run(checks, suite.steps, arguments.only, report)
    print(report.verdict)
    sys.exit(report.verdict != "PASSED")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__, epilog="See docs/gpu.md.")
    parser.add_argument("--engine", choices=SUITES, default="exllamav2", help="default: exllamav2")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="gets gpu-check.json and the extension")
    parser.add_argument("--only", metavar="STEP", action="append", help="run this step; may be repeated")
    parser.add_argument("--turns", metavar="N", type=positive, default=4, help="of each recording")
    arguments = parser.parse_args()
    if not set(arguments.only or ()) <= (steps := SUITES[arguments.engine].steps).keys():
        parser.error(f"the steps of {arguments.engine} are {', '.join(steps)}")
    return arguments


def _run(checks: Checks, steps: Mapping[str, int], only: list[str] | None, report: Report) -> None:
    def leave_out() -> None:
        raise Skipped("It would end past ten minutes. Run it with --only.")

    for step, estimate in steps.items():
        if only and step not in only:
            continue
        if not only and time.time() - psutil.Process().create_time() + estimate > MAX_SECONDS:
            report.attempt(step, leave_out)
            continue
        for name, check in checks.of_step(step).items():
            report.attempt(name, check)


if __name__ == "__main__":
    main()
