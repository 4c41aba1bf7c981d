"""Times both engines on one model folder, one after the other, since each takes all of the GPU's memory."""

import contextlib
import dataclasses
import functools
import gc
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.replay import forced_worker
from bench.replay.forced_worker import Tally
from bench.replay.recordings import Playlist, RecordedTurn, Recording, playlists
from bench.replay.stock import Ngram, StockEngine
from bench.replay.stock_attention import PAGE_SIZE
from trunkline_inference.backend import SamplingSettings
from trunkline_inference.backends.cuda.gpu import Gpu
from trunkline_inference.backends.exllamav2.loading import load_onto
from trunkline_inference.backends.exllamav2.runner import Limits
from trunkline_inference.folder_tokenizer import load_tokenizer
from trunkline_inference.loaded_model import LoadedModel
from trunkline_inference.tokenizer import Vocabulary
from trunkline_runtime.errors import TrunklineError

# Qwen3's own defaults.
SAMPLING = SamplingSettings(temperature=0.6, top_k=20, top_p=0.95)
OURS, STOCK = "Trunkline", "stock"
_SPEEDUPS = ("speedup_vs_default", "speedup_vs_best")


@dataclass(frozen=True)
class Rules:
    """By default, for ExLlamaV2."""

    limits: Any = field(default_factory=Limits)
    agent_counts: Sequence[int] = (1, 8)
    # With 3 tokens, eight agents just keep to the stock kernels' 32 rows. The library's own choice is 4.
    tunings: Sequence[Any] = (Ngram(3, 4), Ngram(7, 4), Ngram(4, 4), Ngram(15, 4), Ngram(7, 3))
    # The stock layers capture their own graphs on the 205th step of a size.
    warm_up_tokens: int = 220
    load_onto: Callable[[Sequence[Gpu], Path, int | None, Any, int], LoadedModel] = load_onto
    peer: Callable[[Path, SamplingSettings, int, Gpu], Any] = StockEngine
    # Both sides keep within this much of a larger card.
    memory_bytes: int | None = None


class _SmallerCard:
    def __init__(self, gpu: Gpu, memory_bytes: int) -> None:
        self._gpu = gpu
        self._memory_bytes = memory_bytes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gpu, name)

    def free_bytes(self) -> int:
        return min(self._gpu.free_bytes(), self._memory_bytes - self._gpu.used_bytes())


class Race:
    """Each `contests` holds, by name, the playlists of the agents that run at once."""

    def __init__(self, folder: Path, new_gpu: Callable[[], Gpu], rules: Rules) -> None:
        self._folder = folder
        self._new_gpu = new_gpu
        self._rules = rules
        self.tokenizer = load_tokenizer(folder)

    @contextlib.contextmanager
    def ours(self, context: int | None = None, cache_bits: int = 16) -> Iterator[LoadedModel]:
        gc.collect()
        model = self._rules.load_onto([self._card()], self._folder, context, self._rules.limits, cache_bits)
        with contextlib.closing(model.backend):
            yield dataclasses.replace(model, sampling=SAMPLING)

    def time_ours(self, model: LoadedModel, contests: Mapping[str, Sequence[Playlist]]) -> dict[str, Tally]:
        return self._time(OURS, functools.partial(forced_worker.replay, model), contests)

    def time_stock(
        self, contests: Mapping[str, Sequence[Playlist]], tunings: Sequence[Any] = ()
    ) -> dict[str, dict[str, Tally]]:
        """By setting, and then by contest."""
        gc.collect()
        useful = max(sum(map(self._cache_tokens, each)) for each in contests.values())
        with contextlib.closing(self._rules.peer(self._folder, SAMPLING, useful, self._card())) as engine:
            settings = {STOCK: None} | {str(tuning): tuning for tuning in tunings}
            return {
                name: self._time(name, functools.partial(engine.replay, tuning=tuning), contests)
                for name, tuning in settings.items()
            }

    def replay(self, recordings: Sequence[Recording]) -> dict[str, Any]:
        contests = {f"{count} at once": playlists(recordings, count) for count in self._rules.agent_counts}
        longest = max(self._length(turn) for recording in recordings for turn in recording)
        with self.ours(longest) as model:
            runs, device = {OURS: self.time_ours(model, contests)}, model.device
        del model  # with its weights
        runs |= self.time_stock(contests, self._rules.tunings)
        by_count = {
            str(len(contest)): _compared({engine: tallies[name] for engine, tallies in runs.items()})
            for name, contest in contests.items()
        }
        lowest = {key: min(each[key] for each in by_count.values()) for key in _SPEEDUPS}
        return {**lowest, "gpu": device, "turns_per_agent": sum(map(len, recordings)), "agents": by_count}

    def _card(self) -> Any:
        limit = self._rules.memory_bytes
        return _SmallerCard(self._new_gpu(), limit) if limit else self._new_gpu()

    def _time(
        self,
        engine: str,
        play: Callable[[Sequence[Playlist]], Tally],
        contests: Mapping[str, Sequence[Playlist]],
    ) -> dict[str, Tally]:
        filler = fresh_output(self.tokenizer.vocabulary, self._rules.warm_up_tokens)
        tallies = {}
        for name, contest in contests.items():
            play([[dataclasses.replace(playlist[0], output=filler)] for playlist in contest])
            gc.collect()
            tally = tallies[name] = play(contest)
            if tally.outputs != [[turn.output for turn in playlist] for playlist in contest]:
                raise TrunklineError(
                    f"{engine} did not write the recorded tokens, so its time means nothing."
                )
            counts = f"{tally.output_tokens} tokens in {tally.passes} passes"
            print(f"     {name}: {engine}: {tally.seconds:.2f} s, {counts}", file=sys.stderr, flush=True)
        return tallies

    def _length(self, turn: RecordedTurn) -> int:
        """With room for a draft, and for the turn to be cut into other tokens than its rendering."""
        return len(turn.prompt) + max(len(turn.output), self._rules.warm_up_tokens) + 2 * PAGE_SIZE

    def _cache_tokens(self, playlist: Playlist) -> int:
        """Room for every turn as if none shared a page."""
        return sum(map(self._length, playlist))


def fresh_output(vocabulary: Vocabulary, length: int) -> list[int]:
    """A turn of words of which none comes twice, so that no drafter has anything to copy."""
    words = [token for token, piece in enumerate(vocabulary.pieces) if piece.isalpha()]
    return [*random.Random(length).sample(words, length - 1), min(vocabulary.end_tokens)]


def _compared(runs: Mapping[str, Tally]) -> dict[str, Any]:
    best = min((name for name in runs if name != OURS), key=lambda name: runs[name].seconds)
    speedups = [round(runs[name].seconds / runs[OURS].seconds, 3) for name in (STOCK, best)]
    figures = {name: tally.figures() for name, tally in runs.items()}
    return {**dict(zip(_SPEEDUPS, speedups, strict=True)), "best": best, "runs": figures}
