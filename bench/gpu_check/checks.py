"""The checks, in steps that can each run alone."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.gpu_check import carried_materials, llama_cpp, long_context, products, speed, tool_call
from bench.gpu_check.cases import Case
from bench.gpu_check.logits import CACHE_TOLERANCES, Walk, cache_errors
from bench.gpu_check.random_models import Config, load_reference, write_tokenizer
from bench.gpu_check.report import Inapplicable, Skipped
from bench.gpu_check.sampling import SETTINGS, wrong_picks
from bench.replay.engines import Contender
from bench.replay.race import Race
from bench.replay.recordings import load_recordings
from bench.replay.staging import stage
from bench.replay.stock_exllamav3 import LONG_CHUNKS
from trunkline_inference.backend import SamplingSettings
from trunkline_inference.backends.cuda.extension import Extension
from trunkline_inference.backends.cuda.gpu import Gpu
from trunkline_inference.backends.exllamav2.support import read_architecture
from trunkline_inference.loaded_model import LoadedModel
from trunkline_inference.model_folder import read_chat_template
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text

_WINDOWED = Case("Mistral", "mistral", "FP16", {"sliding_window": 20})


@dataclass(frozen=True)
class Suite:
    """For one engine."""

    # In order, with the seconds that each is estimated to take on an H100 with 16 cores.
    steps: Mapping[str, int]
    extension: Extension
    contender: Contender
    write_small: Callable[[Path, Config, str, Path | None], None]
    walk: Walk
    cases: Sequence[Case]
    small_shape: Config
    # The largest error of a logit, in standard deviations of the logits.
    tolerance: float
    sizes: speed.Sizes = field(default_factory=speed.Sizes)
    samplings: Sequence[SamplingSettings] = tuple(SETTINGS)
    product_rows: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    long_context: int = 262_144
    # Of each of the two recordings that are replayed.
    turns: int = 4


class Checks:
    def __init__(
        self, new_gpu: Callable[..., Gpu], num_gpus: int, suite: Suite, directory: Path, carried: Path
    ) -> None:
        """`new_gpu` takes an index, which is 0 by default."""
        self._new_gpu = new_gpu
        self._gpu = new_gpu()
        self._num_gpus = num_gpus
        self._suite = suite
        self._rules = suite.contender.rules
        self._directory = directory
        self._carried = carried

    def of_step(self, step: str) -> Mapping[str, Callable[[], object]]:
        """By name. Each gives its result, or raises."""
        if step == "logits":
            return {f"logits, {case}": functools.partial(self._logits, case) for case in self._suite.cases}
        return {step: getattr(self, f"_{step.replace('-', '_')}")}

    def _small(self, case: Case, **changes: int) -> tuple[Path, Any]:
        """A model's folder, and transformers' model of the same weights."""
        small, dense = self._directory / "small" / str(case), self._directory / "dense" / str(case)
        if not small.exists():
            self._suite.write_small(
                small, case.config(self._suite.small_shape) | changes, case.weights, dense
            )
        return small, load_reference(dense)

    @contextlib.contextmanager
    def _loaded(
        self,
        folder: Path,
        context: int | None = None,
        cache_bits: int = 16,
        *,
        tensor_cores: bool = False,
        num_gpus: int = 1,
    ) -> Iterator[LoadedModel]:
        gc.collect()
        limits = self._rules.limits
        if not tensor_cores and hasattr(limits, "tensor_cores"):
            limits = dataclasses.replace(limits, tensor_cores=False)
        gpus = [self._new_gpu(index) for index in range(num_gpus)]
        model = self._rules.load_onto(gpus, folder, context, limits, cache_bits)
        with contextlib.closing(model.backend):
            yield model

    def _logits(self, case: Case) -> str:
        folder, reference = self._small(case)
        # Our products compile anew for each format and shape, so only one GPTQ and one EXL2 model try them.
        with self._loaded(folder, tensor_cores=case in self._suite.cases[:2]) as model:
            errors = dict(self._suite.walk(model.backend, reference, self._rules.limits))
        _require_within(errors, self._suite.tolerance)
        return f"largest error {max(errors.values()):.4f} in {len(errors)} kinds of step"

    def _sampling(self) -> str:
        if wrong := wrong_picks(self._gpu, self._suite.contender.config["vocab_size"], self._suite.samplings):
            raise AssertionError(f"Other tokens than on the host under {wrong}")
        return f"the same tokens as on the host under {len(self._suite.samplings)} settings"

    def _tool_call(self) -> str:
        case, folder = self._suite.cases[0], self._directory / "served"
        self._suite.write_small(folder, case.config(self._suite.small_shape), case.weights, None)
        with self._loaded(folder) as model:
            calls = asyncio.run(tool_call.request_calls(model))
        if calls not in [[(tool_call.TOOL, {"colour": colour})] for colour in tool_call.COLOURS]:
            raise AssertionError(f"The model wrote {calls}")
        return str(calls[0])

    def _cache(self) -> dict[int, dict[str, float]]:
        folder, reference = self._small(self._suite.cases[0])
        load = functools.partial(self._loaded, folder, None)
        errors = cache_errors(load, reference, self._rules.limits, self._suite.walk)
        for bits, tolerance in CACHE_TOLERANCES.items():
            _require_within(errors[bits], tolerance + self._suite.tolerance)
        return errors

    def _split(self) -> str:
        if self._num_gpus < 2:
            raise Inapplicable("It needs two GPUs.")
        case, folder = self._suite.cases[0], self._directory / "split"
        config = dict(case.config(self._suite.small_shape)) | {"num_hidden_layers": 4}
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"] * 2
        self._suite.write_small(folder / "model", config, case.weights, folder / "dense")
        with self._loaded(folder / "model", num_gpus=2) as model:
            errors = dict(
                self._suite.walk(model.backend, load_reference(folder / "dense"), self._rules.limits)
            )
        if " + " not in model.device:
            raise AssertionError("All layers went to one GPU, so the other must be nearly full.")
        _require_within(errors, self._suite.tolerance)
        return f"largest error {max(errors.values()):.4f} on {model.device}"

    def _llama_cpp(self) -> str:
        return llama_cpp.compare(self._directory / "llama.cpp", self._suite.small_shape)

    def _long_context(self) -> dict[str, Any]:
        length, page_size = self._suite.long_context, self._rules.limits.page_size
        heads = read_architecture(self._suite.contender.config).heads
        figures: dict[str, Any] = {}
        for bits, tolerance in long_context.TOLERANCES.items():
            error, seconds = long_context.attention_error(self._gpu, heads, page_size, bits, length)
            _require_within({f"attention at {bits} bits": error}, tolerance)
            figures[f"{bits} bits"] = {"error": round(error, 4), "ms_per_layer": round(seconds * 1e3, 3)}
        folder, reference = self._small(_WINDOWED, max_position_embeddings=length)
        with self._loaded(folder, length) as model:
            figures |= long_context.fill_and_park(model.backend, reference, self._gpu)
        _require_within({"logits": figures["logit_error"]}, self._suite.tolerance)
        return figures

    def _products(self) -> str:
        suite, folder = self._suite, self._directory / "products"
        return products.compare(self._gpu, suite.contender.config, suite.product_rows, folder)

    def _staged(self, name: str, tokenizer: Path, template: str) -> Path:
        weights = self._directory / "large"
        if not weights.exists():
            with self._gpu.device:
                self._suite.contender.write(weights, self._suite.contender.config)
        stage(self._directory / name, weights, tokenizer, template)
        return self._directory / name

    def _speed(self) -> dict[str, Any]:
        return speed.measure(*self._lettered_race(), self._suite.sizes, self._gpu)

    def _long_speed(self) -> dict[str, Any]:
        return speed.measure_long(*self._lettered_race(), self._suite.sizes, self._gpu, [LONG_CHUNKS])

    def _lettered_race(self) -> tuple[Race, Path]:
        write_tokenizer(letters := self._directory / "letters", self._suite.contender.config)
        folder = self._staged("speed", letters, read_chat_template(letters))
        return Race(folder, self._new_gpu, self._rules), folder

    def _replay(self) -> dict[str, Any]:
        try:
            found = carried_materials.find(self._carried)
        except StartupError as error:
            raise Skipped(f"{error} Bring them with --prepare.") from error
        template = read_text(found.template)
        race = Race(self._staged("replay", found.tokenizer, template), self._new_gpu, self._rules)
        paths = [found.workloads[0], found.workloads[-1]]
        figures = race.replay(load_recordings(paths, race.tokenizer, template, self._suite.turns))
        return figures | {"workloads": [path.name for path in paths]}


def _require_within(errors: Mapping[str, float], tolerance: float) -> None:
    if not all(error < tolerance for error in errors.values()):
        raise AssertionError(f"Not all within {tolerance}: {errors}")
