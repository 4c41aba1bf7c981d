"""`scripts/bench host`: the scheduler thread's CPU time for each output token, by part.

Agents replay recorded runs over a backend with no weights. With `--gguf`, one turn of prose runs on llama.cpp
and is sampled from its logits, so Python runs on the cold caches that a forward pass leaves.
"""

import argparse
import contextlib
import dataclasses
import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

from bench.replay.command import positive
from bench.replay.forced_worker import replay
from bench.replay.materials import TEMPLATE, TOKENIZER, tokenizer_folder
from bench.replay.recordings import Playlist, load_recordings, playlists, recorded_turns
from bench.replay.weightless import weightless_model
from trunkline_inference.backends.llama_cpp import loading
from trunkline_inference.backends.llama_cpp.backend import LlamaCppBackend
from trunkline_inference.backends.llama_cpp.context import Context
from trunkline_inference.core.backend import SamplingSettings
from trunkline_inference.core.loaded_model import LoadedModel
from trunkline_inference.models.hf_tokenizer import load_tokenizer
from trunkline_inference.scheduler.speculation import Speculator
from trunkline_inference.server.scheduler_thread import SchedulerThread
from trunkline_inference.turn.output_state import TurnOutput
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text

_PARTS: Mapping[str, tuple[type, str]] = {
    "total": (SchedulerThread, "_step_until_report"),
    "engine": (Context, "_run"),
    "masks": (TurnOutput, "masks"),
    "drafts": (Speculator, "add_drafts"),
    "accepting": (TurnOutput, "accept"),
    "sampling": (LlamaCppBackend, "sample"),
    "events": (SchedulerThread, "_report"),
}
_PROSE = " ".join(topics["objects"].split()[:130])
_SAMPLED = SamplingSettings(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", metavar="WORKLOAD", nargs="*", type=Path, help="a recorded run")
    parser.add_argument("--agents", metavar="N", type=positive, default=8, help="default: 8")
    parser.add_argument("--turns", metavar="N", type=positive, help="play only each run's first N turns")
    parser.add_argument("--template", type=Path, default=TEMPLATE, help="default: Qwen2.5's, in ../shared")
    parser.add_argument("--tokenizer", type=Path, help=f"a model's folder; default: {TOKENIZER}")
    parser.add_argument("--gguf", metavar="FILE", type=Path, help="sample prose on this model instead")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if bool(arguments.gguf) == bool(arguments.workloads):
        raise StartupError("Name either recorded runs or --gguf.")
    if arguments.gguf:
        return _prose(arguments.gguf)
    template = read_text(arguments.template)
    tokenizer = load_tokenizer(arguments.tokenizer or tokenizer_folder())
    recordings = load_recordings(arguments.workloads, tokenizer, template, arguments.turns)
    return host_time(weightless_model(tokenizer, template), playlists(recordings, arguments.agents))


def host_time(model: LoadedModel, agents: Sequence[Playlist]) -> dict[str, Any]:
    """Replays the turns. The total leaves out the engine's own time, and `other` is what no part covers."""
    seconds: dict[str, float] = Counter()
    with contextlib.ExitStack() as patches:
        for part, (owner, name) in _PARTS.items():
            patches.enter_context(mock.patch.object(owner, name, _timed(getattr(owner, name), part, seconds)))
        tally = replay(model, agents)
    total = seconds.pop("total") - seconds.pop("engine", 0)
    parts = {**seconds, "other": total - sum(seconds.values()), "total": total}
    per_token = {part: round(1e6 * spent / tally.output_tokens) for part, spent in parts.items()}
    counts = {"output_tokens": tally.output_tokens, "passes": tally.passes, "rows": tally.rows}
    return counts | {"microseconds_per_token": per_token}


def _timed(method: Callable[..., Any], part: str, seconds: dict[str, float]) -> Callable[..., Any]:
    @functools.wraps(method)
    def timed(*arguments: Any) -> Any:
        started = time.thread_time()
        result = method(*arguments)
        seconds[part] += time.thread_time() - started
        return result

    return timed


def _prose(gguf: Path) -> dict[str, Any]:
    model = dataclasses.replace(loading.load(gguf, 2048), sampling=_SAMPLED)
    messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": _PROSE}]
    with contextlib.closing(model.backend):
        turns = list(recorded_turns({"messages": messages}, model.tokenizer, model.chat_template))
        return host_time(model, [turns])
