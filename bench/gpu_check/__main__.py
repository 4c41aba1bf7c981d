"""Checks the ExLlamaV2 engine on this machine's first GPU."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from bench.gpu_check import carried_extension
from bench.gpu_check.cases import CASES
from bench.gpu_check.checks import Checks, Suite, attempt
from bench.gpu_check.speed import Workload
from trunkline_inference.backends.exllamav2 import extension, prerequisites
from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.backends.exllamav2.runner import Limits

CARRIED = Path(__file__).resolve().parents[2] / ".gpu-check"

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}
SUITE = Suite(
    limits=Limits(),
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
    workloads=[Workload(1, 1024, 256), Workload(8, 1024, 256), Workload(1, 16384, 256)],
    # The stock layers capture their own graphs on the 205th step of a size.
    warm_up_steps=220,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__, epilog="See docs/gpu.md.")
    parser.add_argument("--out", type=Path, help="write the built extension into this folder, as xz")
    out = parser.parse_args().out
    if (capability := extension.gpu_capability()) is None:
        sys.exit("\n".join(prerequisites.missing()))
    print(f"{Gpu().name}, torch {torch.__version__}, Python {sys.version.split()[0]}", flush=True)
    built = attempt("extension", lambda: carried_extension.prepare(capability, CARRIED, out))
    if absent := prerequisites.missing():
        sys.exit("\n".join(absent))
    with tempfile.TemporaryDirectory() as directory:
        passed = built and Checks(Gpu, SUITE, Path(directory)).run()
    print("PASSED" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
