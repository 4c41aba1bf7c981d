"""A worker without gRPC or threads, between the real toolbroker's Offer and Resolve."""

import functools
import json
from dataclasses import dataclass

from tests.support.conversations import json_call, request, tag_call, user
from tests.support.scripted_model import scripted_model, template_source
from trunkline_inference.scheduler.scheduler import Scheduler
from trunkline_inference.turn.processor import TurnProcessor
from trunkline_protos.conversation_pb2 import TOOL_KIND_CUSTOM, Finish
from trunkline_protos.toolbroker_pb2 import OfferRequest, ResolveRequest
from trunkline_toolbroker.broker import NameBroker


@dataclass
class Outcome:
    written: str
    reasoning: str
    text: str
    calls: list  # (namespace, name, arguments), as the client would get them
    finish: Finish
    prompt_tokens: list


class Worker:
    def __init__(self, model, max_swapped_bytes=0):
        self.model = model
        self._turns = TurnProcessor(model)
        self._scheduler = Scheduler(model.backend, max_swapped_bytes)
        self._broker = NameBroker()

    def run(self, items, tools=(), **fields):
        fields.setdefault("sampling", {"max_output_tokens": 2000})
        turn = self._turns.prepare(request(items, tools, self._broker, **fields))
        self._scheduler.submit(turn.sequence)
        events = []
        while self._scheduler.has_work:
            if self._scheduler.step():
                progress = self._turns.progress(turn)
                if isinstance(progress, Exception):
                    raise progress
                events += progress
        digest = self._broker.offer(OfferRequest(tools=tools)).digest
        return Outcome(
            written=turn.output_state.parser.output.decode(errors="replace"),
            reasoning="".join(event.reasoning for event in events),
            text="".join(event.text for event in events),
            calls=[self._resolve(digest, event.call) for event in events if event.HasField("call")],
            finish=events[-1].finish,
            prompt_tokens=list(turn.prompt.tokens),
        )

    def count_tokens(self, items, tools=(), **fields):
        return self._turns.count_tokens(request(items, tools, self._broker, **fields))

    def pause(self, items, tools=(), **fields):
        """Runs idle prefill to its end, for a history that ends with the model's turn."""
        asked = request(items, tools, self._broker, **fields)
        self._scheduler.prefill_while_idle(self._turns.forecasts(asked))
        while self._scheduler.has_work:
            assert not self._scheduler.step()

    def _resolve(self, digest, written):
        call = self._broker.resolve(ResolveRequest(digest=digest, call=written)).call
        arguments = call.arguments if call.kind == TOOL_KIND_CUSTOM else json.loads(call.arguments)
        return call.name.namespace, call.name.name, arguments


@dataclass(frozen=True)
class Dialect:
    """A call syntax, and how the model's markers reach the worker."""

    template: str
    added_markers: bool = True
    spells_out: bool = False

    def __str__(self):
        markers = "spelled-out" if self.spells_out else "added" if self.added_markers else "plain"
        return f"{self.template}-{markers}"

    @property
    def has_tags(self):
        return self.template == "tag_calls"

    def call(self, name, arguments):
        return (tag_call if self.has_tags else json_call)(name, arguments)

    def answer(self, text):
        """The tag template opens the reasoning, which the model must close."""
        return f"<think>\nHm.\n</think>\n\n{text}" if self.has_tags else text

    def worker(self, choose, **options):
        source = template_source(self.template)
        return Worker(scripted_model(choose, source, self.added_markers, self.spells_out, **options))

    def run(self, answers, tools, **fields):
        """On a worker that all such runs share, since loading one takes longer than a run."""
        worker, script = _shared_worker(self)
        script[:] = map(self.answer, [answers] if isinstance(answers, str) else answers)
        return worker.run([user("Go.")], tools, **fields)


@functools.cache
def _shared_worker(dialect):
    script = []
    return dialect.worker(lambda _: script), script


JSON, TAGS, OWN_PROMPT = Dialect("json_calls"), Dialect("tag_calls"), Dialect("no_tools", added_markers=False)
DIALECTS = [
    JSON,
    TAGS,
    OWN_PROMPT,
    Dialect("json_calls", spells_out=True),
    Dialect("tag_calls", spells_out=True),
    Dialect("tag_calls", added_markers=False),
]
