"""`scripts/bench replay`."""

import argparse
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from bench.replay.passes import count_passes
from bench.replay.recordings import load_recordings
from trunkline_inference.folder_tokenizer import load_tokenizer
from trunkline_runtime.files import read_text

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).resolve().parents[3] / "shared/templates/Qwen-Qwen2.5-7B-Instruct.jinja"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", metavar="WORKLOAD", nargs="+", type=Path, help="a recorded run")
    parser.add_argument("--count-passes", action="store_true", help="count passes; needs no weights or GPU")
    parser.add_argument("--template", type=Path, default=TEMPLATE, help="default: Qwen2.5's, in ../shared")
    parser.add_argument("--tokenizer", type=Path, help=f"a model's folder; default: {TOKENIZER}")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    template = read_text(arguments.template)
    folder = arguments.tokenizer or snapshot_download(
        TOKENIZER, allow_patterns="*.json", ignore_patterns="*/*"
    )
    tokenizer = load_tokenizer(Path(folder))
    recordings = load_recordings(arguments.workloads, tokenizer, template)
    return count_passes(recordings, tokenizer, template)
