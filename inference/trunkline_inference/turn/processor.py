"""Converts a request into a sequence for the scheduler, and the sequence's tokens into events."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from trunkline_inference.core.backend import abilities_of
from trunkline_inference.core.loaded_model import LoadedModel
from trunkline_inference.core.sequence import SequenceState
from trunkline_inference.kv_cache.prefix import before_image, common_length
from trunkline_inference.prompt.encoder import EncodedPrompt, PromptEncoder
from trunkline_inference.prompt.rendering import ChatFormat, Prompt, callable_tools
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.turn.completions import CompletionProcessor, PreparedCompletion
from trunkline_inference.turn.images import Images, ResolvedConversation
from trunkline_inference.turn.logprobs import LogprobRecorder
from trunkline_inference.turn.output_factory import OutputFactory
from trunkline_inference.turn.output_state import TurnOutput
from trunkline_inference.turn.prompt_limit import PromptLimit
from trunkline_inference.turn.sampling_settings import SamplingResolver
from trunkline_inference.turn.token_records import TokenRecords
from trunkline_protos.conversation_pb2 import (
    ROLE_SYSTEM,
    ROLE_USER,
    Conversation,
    Event,
    Finish,
    Message,
    Part,
    Role,
)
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
        tokens, stable_length, checkpoint_positions = (
            encoded.tokens[:],
            encoded.stable_length,
            encoded.user_starts,
        )
        if request.prefill_only:
            encoded, stable_length, checkpoint_positions = self._prefix_to_warm(resolved, encoded, tools)
            tokens = encoded.tokens[: stable_length + 1]
        tiles = self._images.place(resolved, encoded.tokens) if self._images and resolved.layouts else []
        logprobs = None
        if sampling.HasField("top_logprobs"):
            logprobs = LogprobRecorder(
                self._vocabulary.pieces, sampling.top_logprobs, output_state.parser.take_events
            )
        sequence = SequenceState(
            conversation.tenant,
            tokens,
            stable_length,
            settings,
            sampling.seed if sampling.HasField("seed") else secrets.randbits(64),
            sampling.max_output_tokens or None,
            output_state,
            checkpoint_positions=[length for length in checkpoint_positions if length <= stable_length],
            prefill_only=request.prefill_only,
            watch_logits=logprobs.watch if logprobs else None,
            records=self.records.of(encoded.conversation_id),
            opening_length=encoded.opening_length,
            tiles=[tile for tile in tiles if tile.end < len(tokens)],
        )
        return PreparedTurn(
            encoded,
            output_state,
            sequence,
            logprobs.take_events if logprobs else output_state.parser.take_events,
        )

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

    def _prefix_to_warm(
        self, resolved: ResolvedConversation, own: EncodedPrompt, tools: ToolLookup
    ) -> tuple[EncodedPrompt, int, list[int]]:
        """For a prefill-only request, returns a prompt, how much of it to prefill, and checkpoint positions.

        The part to prefill is what a longer conversation would share. Only the template knows that, so it
        renders a few possible continuations, and their tokens are compared.
        """
        conversation = resolved.conversation

        def followed_by(role: "Role.ValueType", text: str) -> EncodedPrompt:
            longer = Conversation()
            longer.CopyFrom(conversation)
            longer.items.add(message=Message(role=role, parts=[Part(text=text)]))
            return self._encoder.encode(
                conversation.tenant, self.format.prompt(longer, tools), tools, resolved.tokens
            )

        def shared(first: EncodedPrompt, second: EncodedPrompt) -> int:
            # The last token that both have may merge with some other text.
            length = max(common_length(first.tokens, second.tokens, len(own.tokens)) - 1, 0)
            return before_image(first.tokens, length)

        asked = followed_by(ROLE_USER, "a")
        last = conversation.items[-1] if conversation.items else None
        if last and (
            last.HasField("result") or (last.HasField("message") and last.message.role == ROLE_USER)
        ):
            prompt, length, other = own, own.stable_length, asked
        else:
            prompt, length = asked, shared(asked, followed_by(ROLE_USER, "1"))
            other = followed_by(ROLE_SYSTEM, "1")
        return prompt, length, [*prompt.user_starts, shared(prompt, other)]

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
