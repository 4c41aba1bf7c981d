"""`trunkline explain`: runs a request and a raw reply through the serving code, with no model or server."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence, Set
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trunkline_cli.models.templates import find_template
from trunkline_cli.printing import harmless
from trunkline_cli.saved_requests import read_request
from trunkline_edge.apis.responses.encoder import ResponseEncoder
from trunkline_edge.core.errors import FruitlessTurn
from trunkline_edge.core.hosted_tools import hosted_types, leave_out
from trunkline_edge.turn.loop import run_turn
from trunkline_edge.turn.tool_offers import Offers
from trunkline_inference.grammar.steering import Steering, first_steering
from trunkline_inference.prompt.rendering import ChatFormat, callable_tools
from trunkline_inference.syntax.layout import Phase
from trunkline_inference.syntax.parser import ReplyParser
from trunkline_protos.conversation_pb2 import Accepted, Conversation, Event, Finish
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_protos.toolbroker_pb2 import OfferRequest, OfferResponse, ResolveRequest, ResolveResponse
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError, TrunklineError
from trunkline_runtime.files import read_text
from trunkline_toolbroker.broker import NameBroker

# A template need not show a model's end tokens, and there are no model files here to name them.
_USUAL_END_TOKENS = ("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")
# This is about as often as a worker checks for a loop.
_CHARACTERS_BETWEEN_LOOP_CHECKS = 256


class _LocalBroker:
    def __init__(self) -> None:
        self._broker = NameBroker()

    async def offer(self, request: OfferRequest) -> OfferResponse:
        return self._broker.offer(request)

    async def resolve(self, request: ResolveRequest) -> ResolveResponse:
        return self._broker.resolve(request)


class _GivenReply:
    """A stand-in for a worker, which renders the prompt and parses the reply that it was given."""

    def __init__(self, chat_format: ChatFormat, reply: str) -> None:
        self._format = chat_format
        self._reply = reply
        self.prompt: str | None = None
        self.steering: Steering | None = None
        self.repairs: Sequence[str] = ()

    def left_out(self, conversation: Conversation) -> Set[str]:
        return hosted_types(conversation)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        if self.prompt is not None:
            note = request.conversation.items[-1].message.parts[0].text
            raise FruitlessTurn(
                f"The reply lacks an answer or a whole call. A model would be asked again, and told: {note}"
            )
        tools = callable_tools(request.conversation, request.spellings)
        prompt = self._format.prompt(request.conversation, tools)
        if reply := self._before_end_tokens():
            self.steering = first_steering(self._format, request.conversation, prompt, tools, reply)
        self.prompt = self._format.literal.reveal(prompt.text)
        parser = self._format.parser(prompt, tools, request.conversation)
        self._feed(parser)
        finish = Finish(reason=parser.end(Finish.REASON_STOP))
        self.repairs = parser.repairs
        yield [Event(accepted=Accepted()), *parser.take_events(), Event(finish=finish)]

    def _feed(self, parser: ReplyParser) -> None:
        """Parses the reply. Where a worker would close looping reasoning, it skips to the closing marker."""
        reply, position = self._before_end_tokens(), 0
        close = self._format.layout.reasoning.close
        while position < len(reply) and not parser.stopped:
            parser.feed(reply[position : position + _CHARACTERS_BETWEEN_LOOP_CHECKS].encode())
            position += _CHARACTERS_BETWEEN_LOOP_CHECKS
            if not parser.is_looping():
                continue
            if parser.phase is Phase.REASONING:
                parser.forget_doubtful_calls()
                marker = reply.find(close.words[0], position - len(close.words[0]) + 1)
                position = max(marker, position) if marker >= 0 else len(reply)
            else:
                parser.halt(Finish.REASON_REPETITION)

    def _before_end_tokens(self) -> str:
        """Returns the reply without any end tokens that were saved with it, since a worker parses none."""
        reply, ends = self._reply, (*self._format.layout.turn_ends, *_USUAL_END_TOKENS)
        while end := next(filter(reply.rstrip().endswith, ends), ""):
            reply = reply.rpartition(end)[0]
        return reply


def explain(
    request: Path,
    template: str | Path | None,
    reply_file: Path | None,
    as_json: bool,
    config: Config | None = None,
) -> None:
    given = read_request(request)
    try:
        chat_format = ChatFormat(find_template(str(template or given.model), config or Config()))
    except StartupError as error:
        if template or not given.model:
            raise
        # A model that was served by its path is captured under that path's last part.
        raise StartupError(f"{error}\nPass --template with the source of {given.model!r}.") from error
    # Editors end a file with a line break.
    reply = read_text(reply_file).removesuffix("\n") if reply_file else given.reply
    model = _GivenReply(chat_format, reply or "")
    response = asyncio.run(_respond(given.conversation(), model))
    report: dict[str, Any] = {"prompt": model.prompt, "output": response["output"]}
    if reply is not None and response["error"]:
        report["error"] = response["error"]["message"]
    if model.steering:
        report["steered"] = asdict(model.steering)
    if model.repairs:
        report["repairs"] = list(model.repairs)
    if given.prompt not in (None, model.prompt):
        report["differs_from_capture"] = True
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print("=== Call syntax", *chat_format.findings, f"\n=== Prompt\n{harmless(model.prompt or '')}", sep="\n")
    if "differs_from_capture" in report:
        print("\n=== Note\nThe model got another prompt than this one. The capture's file has it.")
    if reply is not None:
        print(f"\n=== Grammar\n{model.steering or 'It allows the whole reply.'}")
        if model.repairs:
            print("\n=== Repairs", *model.repairs, sep="\n")
        print(f"\n=== Output\n{harmless(json.dumps(report['output'], indent=2, ensure_ascii=False))}")
    if "error" in report:
        print(f"\n=== Error\n{harmless(report['error'])}")


async def _respond(conversation: Conversation, model: _GivenReply) -> dict[str, Any]:
    encoder = ResponseEncoder({})
    leave_out(conversation, model.left_out(conversation))
    try:
        async for events in run_turn(conversation, Offers(_LocalBroker()), model):
            encoder.encode(events)
    except TrunklineError as error:
        if model.prompt is None:
            raise
        encoder.fail(error)
    return encoder.result()
