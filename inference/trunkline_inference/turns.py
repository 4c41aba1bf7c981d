"""From a request to work for the scheduler, and from its tokens back to events."""

import dataclasses
import logging
import secrets
from dataclasses import dataclass

from trunkline_inference.backend import SamplingSettings
from trunkline_inference.generation import Generation
from trunkline_inference.loaded_model import LoadedModel
from trunkline_inference.prompt.encoder import EncodedPrompt, PromptEncoder
from trunkline_inference.prompt.rendering import ChatFormat, Prompt, callable_tools
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.replies import Replies
from trunkline_inference.reply import Reply
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import Event, Finish, Sampling, Usage
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import ContextOverflow, TrunklineError

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Turn:
    prompt: EncodedPrompt
    reply: Reply
    generation: Generation


class Turns:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._vocabulary = vocabulary = model.tokenizer.vocabulary
        template = ChatTemplate(
            model.chat_template, vocabulary.bos_text, vocabulary.eos_text, model.template_variables
        )
        self.format = ChatFormat(template, vocabulary.markers)
        self._encoder = PromptEncoder(model.tokenizer, self.format)
        self._replies = Replies(model.tokenizer, self.format)
        self._longest_piece = max(map(len, vocabulary.pieces))
        log.info("Call syntax: %s.", self.format.description)

    def prepare(self, request: GenerateRequest) -> Turn:
        """Does all the slow work of a request, on any thread."""
        conversation = request.conversation
        tools = callable_tools(conversation, request.spellings)
        prompt = self.format.prompt(conversation, tools)
        encoded = self._encode(conversation.tenant, prompt, tools)
        reply = self._replies.start(conversation, prompt, encoded, tools)
        sampling = conversation.sampling
        generation = Generation(
            conversation.tenant,
            encoded.tokens[:],
            encoded.stable_length,
            _settings(sampling, self._model.sampling),
            sampling.seed if sampling.HasField("seed") else secrets.randbits(64),
            sampling.max_output_tokens or None,
            reply,
        )
        return Turn(encoded, reply, generation)

    def progress(self, turn: Turn) -> list[Event] | TrunklineError:
        """What is new since the last time. Call it between the scheduler's steps."""
        generation, parser = turn.generation, turn.reply.parser
        reason = generation.outcome
        if reason is None:
            return parser.take_events()
        if isinstance(reason, TrunklineError):
            return reason
        reason = parser.end(reason)
        if reason == Finish.REASON_STOP:
            self._remember(turn)
        usage = Usage(
            input_tokens=generation.num_prompt_tokens,
            cached_tokens=generation.num_cached_tokens,
            output_tokens=generation.num_output_tokens,
            reasoning_tokens=turn.reply.num_reasoning_tokens,
        )
        return [*parser.take_events(), Event(finish=Finish(reason=reason, usage=usage))]

    def _remember(self, turn: Turn) -> None:
        generation = turn.generation
        output = generation.tokens[generation.num_prompt_tokens :]
        self._replies.remember(generation.tenant, turn.prompt, turn.reply, output)
        self._encoder.remember(
            turn.prompt, output[:-1] if output[-1] in self._vocabulary.end_tokens else output
        )

    def _encode(self, tenant: str, prompt: Prompt, tools: ToolLookup) -> EncodedPrompt:
        context = self._model.backend.context
        # Tokenizing is slow, so a prompt that cannot fit however it is cut is refused without it.
        size = f"at least {len(prompt.text) // self._longest_piece}"
        if len(prompt.text) // self._longest_piece < context:
            encoded = self._encoder.encode(tenant, prompt, tools)
            if len(encoded.tokens) < context:
                return encoded
            size = str(len(encoded.tokens))
        raise ContextOverflow(
            f"The prompt has {size} tokens, and the model's context holds {context}, the answer included."
        )


def _settings(asked: Sampling, defaults: SamplingSettings) -> SamplingSettings:
    known = {field.name for field in dataclasses.fields(defaults)}
    given = {field.name: value for field, value in asked.ListFields() if field.name in known}
    return dataclasses.replace(defaults, **given)
