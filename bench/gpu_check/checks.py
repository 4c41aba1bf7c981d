"""The checks in order. One that fails does not stop the next, so a single run tells all that it can."""

import asyncio
import contextlib
import functools
import gc
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.gpu_check import products, speed, stock, tool_call
from bench.gpu_check.cases import Case
from bench.gpu_check.logits import logit_errors
from bench.gpu_check.random_models import Config, load_reference, write_model
from bench.gpu_check.sampling import SETTINGS, wrong_picks
from bench.gpu_check.speed import Speed, Workload
from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.backends.exllamav2.loading import load_onto
from trunkline_inference.backends.exllamav2.runner import Limits
from trunkline_inference.loaded_model import LoadedModel


@dataclass(frozen=True)
class Suite:
    limits: Limits
    cases: Sequence[Case]
    small_shape: Config
    # The largest error of a logit, in standard deviations of the logits.
    tolerance: float
    large_config: Config
    workloads: Sequence[Workload]
    # Untimed, before each workload.
    warm_up_steps: int
    product_rows: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Checks:
    def __init__(self, new_gpu: Callable[[], Gpu], suite: Suite, directory: Path) -> None:
        self._new_gpu = new_gpu
        self._gpu = new_gpu()
        self._suite = suite
        self._directory = directory
        self._large = directory / "large"
        self._speeds: dict[str, list[Speed]] = {}

    def run(self) -> bool:
        """Prints a line for each check, then the speeds, and says whether all passed."""
        checks = {f"logits, {case}": functools.partial(self._logits, case) for case in self._suite.cases}
        others = {
            "sampling": self._sampling,
            "tool call over gRPC": self._tool_call,
            "matrix products": self._products,
            "writing the large model": self._write_large,
            "timing Trunkline": self._time_ours,
            # Last, as it moves this thread to a stream of its own.
            "timing the stock generator": self._time_stock,
        }
        outcomes = [attempt(name, check) for name, check in {**checks, **others}.items()]
        self._print_speeds()
        return all(outcomes)

    @contextlib.contextmanager
    def _loaded(self, folder: Path) -> Iterator[LoadedModel]:
        gc.collect()
        model = load_onto(self._new_gpu(), folder, None, self._suite.limits)
        with contextlib.closing(model.backend):
            yield model

    def _logits(self, case: Case) -> str:
        small, dense = self._directory / "small" / str(case), self._directory / "dense" / str(case)
        write_model(small, case.config(self._suite.small_shape), case.weights, dense)
        with self._loaded(small) as model:
            errors = dict(logit_errors(model.backend, load_reference(dense), self._suite.limits))
        if not all(error < self._suite.tolerance for error in errors.values()):
            raise AssertionError(f"Not all within {self._suite.tolerance}: {errors}")
        return f"largest error {max(errors.values()):.4f} in {len(errors)} kinds of step"

    def _sampling(self) -> str:
        if wrong := wrong_picks(self._gpu, self._suite.large_config["vocab_size"]):
            raise AssertionError(f"Other tokens than on the host under {wrong}")
        return f"the same tokens as on the host under {len(SETTINGS)} settings"

    def _tool_call(self) -> str:
        case, folder = self._suite.cases[0], self._directory / "served"
        write_model(folder, case.config(self._suite.small_shape), case.weights)
        with self._loaded(folder) as model:
            calls = asyncio.run(tool_call.request_calls(model))
        if calls not in [[(tool_call.TOOL, {"colour": colour})] for colour in tool_call.COLOURS]:
            raise AssertionError(f"The model wrote {calls}")
        return str(calls[0])

    def _products(self) -> str:
        suite = self._suite
        return products.compare(
            self._gpu, suite.large_config, suite.product_rows, self._directory / "products"
        )

    def _write_large(self) -> str:
        with self._gpu.device:
            write_model(self._large, self._suite.large_config, "GPTQ")
        return f"{(self._large / 'model.safetensors').stat().st_size / 1e9:.1f} GB"

    def _time_ours(self) -> str:
        with self._loaded(self._large) as model:
            self._time("Trunkline", functools.partial(speed.measure, model.backend))
            sizes = [*self._suite.limits.buckets, model.backend.max_rows]
            return "ms per step by rows: " + ", ".join(
                f"{n}: {model.backend.cost(n) * 1e3:.1f}" for n in sizes
            )

    def _time_stock(self) -> str:
        gc.collect()
        torch.cuda.empty_cache()
        steps = self._suite.warm_up_steps + stock.PAGE_SIZE
        tokens = max(w.num_sequences * (w.prompt_length + w.num_steps + steps) for w in self._suite.workloads)
        self._time("stock", stock.StockEngine(self._large, 2 * tokens, self._gpu).measure)
        return "with our attention kernel"

    def _time(self, engine: str, measure: Callable[[list[list[int]], int], Speed]) -> None:
        speeds, vocab_size = [], self._suite.large_config["vocab_size"]
        for workload in self._suite.workloads:
            measure(workload.prompts("warm-up", vocab_size), self._suite.warm_up_steps)
            speeds.append(measure(workload.prompts("timed", vocab_size), workload.num_steps))
        self._speeds[engine] = speeds

    def _print_speeds(self) -> None:
        print(f"\nTokens per second on the {self._gpu.name}: random weights and prompts, no drafts")
        print(f"{'sequences':>9} {'prompt':>7} {'engine':>10} {'prefill':>9} {'decode':>9}")
        for index, workload in enumerate(self._suite.workloads):
            for engine, speeds in self._speeds.items():
                sizes = f"{workload.num_sequences:9} {workload.prompt_length:7}"
                print(f"{sizes} {engine:>10} {speeds[index].prefill:9.0f} {speeds[index].decode:9.1f}")


def attempt(name: str, check: Callable[[], str]) -> bool:
    start = time.monotonic()
    try:
        passed, detail = True, check()
    except Exception:
        passed, detail = False, traceback.format_exc(limit=-4)
    print(f"{'ok  ' if passed else 'FAIL'} {name} ({time.monotonic() - start:.0f} s): {detail}", flush=True)
    return passed
