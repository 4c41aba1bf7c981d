"""Lets another worker carry on a turn whose worker was lost, from the tokens that it had generated."""

import zlib
from collections.abc import Iterable

from trunkline_inference.turn.processor import Prepared
from trunkline_protos.conversation_pb2 import Event, ResumePoint
from trunkline_runtime.errors import Unavailable


class ResumePoints:
    """Follows one turn's events, and marks the points from which it can be resumed."""

    def __init__(self, turn: Prepared, start: ResumePoint, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._turn = turn
        self._start = start
        self._length = len(turn.sequence.tokens)
        self._checksum = 0

    def replay(self, context: int) -> None:
        """Takes the earlier worker's tokens as if they were sampled here, and drops their events.

        The client has those events already, so they must come out the same. Another tokenizer's would not.
        """
        if not self._start.tokens:
            return
        sequence = self._turn.sequence
        for token in self._start.tokens:
            if token < self._vocabulary_size and sequence.outcome is None:
                sequence.accept(token, context)
        point = self.after(self._turn.take_events())
        if sequence.outcome is not None or point != self._start:
            raise Unavailable("The turn's worker was lost, and another worker could not carry it on.")

    def after(self, events: Iterable[Event]) -> ResumePoint:
        """The point after the turn's newest events. It has the tokens since the last point."""
        for event in events:
            # Deltas count by their bytes alone, since two workers may split them differently.
            delta = (event.text or event.reasoning).encode()
            self._checksum = zlib.crc32(delta or event.call.SerializeToString(), self._checksum)
        tokens = self._turn.sequence.tokens
        new_tokens, self._length = tokens[self._length :], len(tokens)
        return ResumePoint(tokens=new_tokens, checksum=self._checksum)
