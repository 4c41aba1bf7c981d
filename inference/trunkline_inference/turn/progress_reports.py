"""Tells the edge how far a turn has got, so that it can count and capture one that never finishes."""

import itertools
import time
from collections.abc import Iterable, Sequence

from trunkline_inference.core.sequence import SequenceState
from trunkline_protos.conversation_pb2 import Event, Progress

# A cancelled turn's output is undercounted by fewer tokens than this.
_TOKENS_BETWEEN_REPORTS = 16


class ProgressReports:
    """One sequence's reports. Given the vocabulary's `pieces`, they hold its text too."""

    def __init__(self, sequence: SequenceState, pieces: Sequence[bytes] | None) -> None:
        self._sequence = sequence
        self._pieces = pieces
        self._num_reported: int | None = None

    def opening(self) -> list[Event]:
        """Returns the prompt's report. Call it before the sequence is scheduled."""
        if self._pieces is None:
            return []
        return [Event(progress=Progress(prompt=self._text(self._sequence.tokens)))]

    def take(self) -> list[Event]:
        """Returns a report if one is due: after the prefill, and then at intervals."""
        sequence, is_first = self._sequence, self._num_reported is None
        start = self._num_reported or sequence.num_prompt_tokens
        interval = 1 if self._pieces else _TOKENS_BETWEEN_REPORTS
        if sequence.admitted_at is None or not (is_first or len(sequence.tokens) - start >= interval):
            return []
        self._num_reported = len(sequence.tokens)
        progress = Progress(
            usage=sequence.usage(),
            prefill_seconds=time.monotonic() - sequence.admitted_at if is_first else 0,
            reply=self._text(sequence.tokens[start:]),
        )
        return [Event(progress=progress)]

    def _text(self, tokens: Iterable[int]) -> bytes:
        """Spells out the tokens that the model saw. An image's are negative."""
        if (pieces := self._pieces) is None:
            return b""
        return b"".join(
            b"[image]" if is_image else b"".join(pieces[token] for token in run)
            for is_image, run in itertools.groupby(tokens, lambda token: token < 0)
        )
