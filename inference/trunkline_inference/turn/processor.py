"""Converts a request into a sequence for the scheduler, and the sequence's tokens into events."""

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trunkline_inference.core.backend import SamplingSettings, abilities_of
from trunkline_inference.core.loaded_model import LoadedModel
from trunkline_inference.core.sequence import Outlook, PlacedTile, SequenceState
from trunkline_inference.prompt.encoder import EncodedPrompt, PromptEncoder
from trunkline_inference.prompt.rendering import ChatFormat, Prompt, callable_tools
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.turn.completions import CompletionProcessor, PreparedCompletion
from trunkline_inference.turn.forecasts import Continuations, KnownPrefix, NoOutput
from trunkline_inference.turn.images import Images, ResolvedConversation
from trunkline_inference.turn.logprobs import LogprobRecorder
from trunkline_inference.turn.output_factory import OutputFactory
from trunkline_inference.turn.output_state import TurnOutput
from trunkline_inference.turn.prompt_limit import PromptLimit
from trunkline_inference.turn.sampling_settings import SamplingResolver
from trunkline_inference.turn.token_records import TokenRecords
from trunkline_protos.conversation_pb2 import Conversation, Event, Finish
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import TrunklineError

log = logging.getLogger(__name__)

# A base model has no chat template. It serves only plain completions, which render none.
_UNUSED_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@dataclass(frozen=True, eq=False)
class PreparedTurn:
    """A request that is rendered, tokenized and ready to be scheduled."""

    prompt: EncodedPrompt
    output_state: TurnOutput
    sequence: SequenceState
    take_events: Callable[[], list[Event]]


Prepared = PreparedTurn | PreparedCompletion


class TurnProcessor:
    """The input and output processing for one model."""

    def __init__(self, model: LoadedModel) -> None:
        self._vocabulary = vocabulary = model.tokenizer.vocabulary
        template = ChatTemplate(
            model.chat_template or _UNUSED_TEMPLATE,
            vocabulary.bos_text,
            vocabulary.eos_text,
            model.template_variables,
        )
        self.format = ChatFormat(template, vocabulary.markers)
        self._encoder = PromptEncoder(model.tokenizer, self.format)
        self.records = TokenRecords(self._encoder, model.backend.context)
        self._outputs = OutputFactory(model.tokenizer, self.format)
        self._sampling = SamplingResolver(model)
        vision = abilities_of(model.backend).vision
        self._images = Images(vision) if vision else None
        self.sees = vision is not None
        self.pieces = vocabulary.pieces
        self._limit = PromptLimit(model.backend.context, vocabulary.pieces)
        self.completions = CompletionProcessor(model, self._sampling, self._limit)
        log.info("Call syntax: %s.", self.format.description)

    def count_tokens(self, request: GenerateRequest) -> int:
        resolved = self._resolve_images(request.conversation)
        tools = callable_tools(resolved.conversation, request.spellings)
        prompt = self.format.prompt(resolved.conversation, tools)
        return len(self._encoder.encode(resolved.conversation.tenant, prompt, tools, resolved.tokens).tokens)

    def prepare(self, request: GenerateRequest) -> PreparedTurn:
        """Renders and tokenizes the prompt, and compiles the grammar. Any thread may call it."""
        resolved = self._resolve_images(request.conversation)
        conversation, sampling = resolved.conversation, resolved.conversation.sampling
        settings = self._sampling.resolve(sampling)
        tools = callable_tools(conversation, request.spellings)
        prompt = self.format.prompt(conversation, tools)
        encoded = self._encode(resolved, prompt, tools)
        output_state = self._outputs.start(conversation, prompt, encoded, tools)
        if request.prefill_only:
            prefix = self._continuations(resolved, tools).to_warm(encoded)
            warming = self._prefill_only(resolved, prefix)
            return PreparedTurn(prefix.prompt, output_state, warming, output_state.parser.take_events)
        logprobs = None
        if sampling.HasField("top_logprobs"):
            logprobs = LogprobRecorder(
                self._vocabulary.pieces, sampling.top_logprobs, output_state.parser.take_events
            )
        sequence = SequenceState(
            conversation.tenant,
            encoded.tokens[:],
            encoded.stable_length,
            settings,
            sampling.seed if sampling.HasField("seed") else secrets.randbits(64),
            sampling.max_output_tokens or None,
            output_state,
            checkpoint_positions=[
                length for length in encoded.user_starts if length <= encoded.stable_length
            ],
            watch_logits=logprobs.watch if logprobs else None,
            records=self.records.of(encoded.conversation_id),
            opening_length=encoded.opening_length,
            tiles=[tile for tile in self._tiles(resolved, encoded) if tile.end < len(encoded.tokens)],
            outlook=Outlook(encoded.conversation_id),
        )
        return PreparedTurn(
            encoded,
            output_state,
            sequence,
            logprobs.take_events if logprobs else output_state.parser.take_events,
        )

    def forecasts(self, request: GenerateRequest) -> list[SequenceState]:
        """The prefixes to prefill while idle, for a conversation that ends with the model's turn."""
        resolved = self._resolve_images(request.conversation)
        tools = callable_tools(resolved.conversation, request.spellings)
        prefixes = self._continuations(resolved, tools).after_turn()
        sequences = [self._prefill_only(resolved, prefix) for prefix in prefixes]
        for sequence, prefix in zip(sequences, prefixes, strict=True):
            # The client may send the model's last turn back changed.
            sequence.stable_length, sequence.outlook.is_forecast = prefix.last_turn_start, True
        return sequences

    def progress(self, turn: Prepared) -> list[Event] | TrunklineError:
        """Returns the turn's new events, or its error. Call it between the scheduler's steps."""
        sequence = turn.sequence
        reason = sequence.outcome
        if reason is None:
            return turn.take_events()
        if isinstance(reason, TrunklineError):
            return reason
        if isinstance(turn, PreparedCompletion):
            return turn.last_events(reason)
        if not sequence.prefill_only:
            reason = turn.output_state.parser.end(reason)
            sequence.outlook.awaits_result = turn.output_state.parser.last_call_end is not None
            if reason == Finish.REASON_STOP:
                self._remember(turn)
        cache_break = "" if sequence.diverged_at is None else turn.prompt.locate(sequence.diverged_at)
        finish = Finish(
            reason=reason,
            usage=sequence.usage(turn.output_state.num_reasoning_tokens),
            stop_sequence=turn.output_state.stop_sequence,
            cache_break=cache_break,
            repairs=turn.output_state.parser.repairs,
        )
        return [*turn.take_events(), Event(finish=finish)]

    def _resolve_images(self, conversation: Conversation) -> ResolvedConversation:
        return self._images.resolve(conversation) if self._images else ResolvedConversation(conversation)

    def _continuations(self, resolved: ResolvedConversation, tools: ToolLookup) -> Continuations:
        def encode(longer: Conversation) -> EncodedPrompt:
            prompt = self.format.prompt(longer, tools)
            self._limit.check_characters(len(prompt.text))
            return self._encoder.encode(longer.tenant, prompt, tools, resolved.tokens, is_probe=True)

        return Continuations(resolved.conversation, encode)

    def _prefill_only(self, resolved: ResolvedConversation, prefix: KnownPrefix) -> SequenceState:
        prompt, length = prefix.prompt, prefix.length
        self._limit.check_tokens(length + 1)
        return SequenceState(
            resolved.conversation.tenant,
            prompt.tokens[: length + 1],
            length,
            SamplingSettings(),
            0,
            None,
            NoOutput(),
            checkpoint_positions=[at for at in (*prompt.user_starts, *prefix.branch_points) if at <= length],
            prefill_only=True,
            records=self.records.of(prompt.conversation_id),
            opening_length=prompt.opening_length,
            tiles=[tile for tile in self._tiles(resolved, prompt) if tile.end <= length],
            outlook=Outlook(prompt.conversation_id, awaits_result=prefix.awaits_result),
        )

    def _tiles(self, resolved: ResolvedConversation, prompt: EncodedPrompt) -> Sequence[PlacedTile]:
        return self._images.place(resolved, prompt.tokens) if self._images and resolved.layouts else []

    def _remember(self, turn: PreparedTurn) -> None:
        sequence = turn.sequence
        output = sequence.tokens[sequence.num_prompt_tokens :]
        self._outputs.remember(sequence.tenant, turn.prompt, turn.output_state, output)
        self.records.remember(
            turn.prompt, output[:-1] if output[-1] in self._vocabulary.end_tokens else output
        )

    def _encode(self, resolved: ResolvedConversation, prompt: Prompt, tools: ToolLookup) -> EncodedPrompt:
        self._limit.check_characters(len(prompt.text))
        encoded = self._encoder.encode(resolved.conversation.tenant, prompt, tools, resolved.tokens)
        self._limit.check_tokens(len(encoded.tokens))
        return encoded
