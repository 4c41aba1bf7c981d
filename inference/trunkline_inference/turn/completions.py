"""A plain completion as a sequence for the scheduler. It has no chat template, parser or grammar."""

import codecs
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trunkline_inference.core.backend import Backend, TokenMask
from trunkline_inference.core.loaded_model import LoadedModel
from trunkline_inference.core.sequence import SequenceState
from trunkline_inference.prompt.infill import InfillEncoder
from trunkline_inference.speculative.suffix_drafter import DraftSource, Passage, SuffixDrafter
from trunkline_inference.syntax.event_buffer import EventBuffer
from trunkline_inference.turn.prompt_limit import PromptLimit
from trunkline_inference.turn.sampling_settings import SamplingResolver
from trunkline_protos.conversation_pb2 import Conversation, Event, Finish

# The next keystroke cancels a completion, and that waits for the running pass. So prefill chunks aim at this.
_PASS_SECONDS = 0.1
# A CPU's threads share a smaller chunk badly.
_MIN_CHUNK_TOKENS = 128


class PlainOutput:
    """The `OutputState` of a completion: its text up to an end token or a stop sequence."""

    def __init__(
        self, pieces: Sequence[bytes], ends: Collection[int], stops: Sequence[str], drafter: SuffixDrafter
    ) -> None:
        self._pieces = pieces
        self._ends = ends
        self._drafter = drafter
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.events = EventBuffer(stops)

    def accept(self, token: int) -> bool:
        if token in self._ends:
            return False
        self._drafter.extend(token, in_call=False)
        self.events.add_text(self._decoder.decode(self._pieces[token]), final=False)
        return not self.events.stop_sequence

    def propose_drafts(self, after: Sequence[int] = ()) -> Iterator[tuple[int, float]]:
        for token, probability in self._drafter.propose_drafts(False, after):
            if token in self._ends:
                return
            yield token, probability

    def masks(self, draft: Sequence[int]) -> list[TokenMask | None]:
        return [None] * (len(draft) + 1)


@dataclass(frozen=True, eq=False)
class PreparedCompletion:
    sequence: SequenceState
    output: PlainOutput

    def take_events(self) -> list[Event]:
        return self.output.events.take()

    def last_events(self, reason: "Finish.Reason.ValueType") -> list[Event]:
        """The rest of the text, and the finish. A character that was cut off is dropped."""
        events = self.output.events
        events.add_text("", final=True)
        finish = Finish(reason=reason, usage=self.sequence.usage(), stop_sequence=events.stop_sequence)
        return [*events.take(), Event(finish=finish)]


class CompletionProcessor:
    def __init__(self, model: LoadedModel, sampling: SamplingResolver, limit: PromptLimit) -> None:
        self._pieces = model.tokenizer.vocabulary.pieces
        self._encoder = InfillEncoder(model.tokenizer)
        self._sampling = sampling
        self._limit = limit
        self._usual_chunk = _quick_chunk(model.backend)

    def prepare(self, conversation: Conversation) -> PreparedCompletion:
        completion, sampling = conversation.completion, conversation.sampling
        settings = self._sampling.resolve(sampling)
        self._limit.check_characters(len(completion.prompt.text) + len(completion.suffix))
        tokens = self._encoder.encode(completion)
        self._limit.check_tokens(len(tokens))
        drafter = SuffixDrafter([Passage(np.array(tokens, np.int32), DraftSource.PROMPT)])
        output = PlainOutput(self._pieces, self._encoder.end_tokens, sampling.stop, drafter)
        sequence = SequenceState(
            conversation.tenant,
            tokens,
            self._encoder.stable_length(tokens),
            settings,
            sampling.seed if sampling.HasField("seed") else secrets.randbits(64),
            sampling.max_output_tokens or None,
            output,
            usual_chunk=self._usual_chunk,
            keeps_tail=False,
        )
        return PreparedCompletion(sequence, output)


def _quick_chunk(backend: Backend) -> int:
    chunk = backend.max_batch_tokens
    while chunk >= 2 * _MIN_CHUNK_TOKENS and backend.cost(chunk) > _PASS_SECONDS:
        chunk //= 2
    return chunk
