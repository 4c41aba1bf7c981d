"""Routes: model names that try each of several models in turn, for any kind of request."""

import functools
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TypeVar

import cachetools

from trunkline_edge.core.errors import (
    BrokerUnavailable,
    Forbidden,
    KeyLimit,
    NotServed,
    Relayed,
    UnknownModel,
    quoted,
    report_for,
)
from trunkline_edge.core.request import Purpose, TurnRequest
from trunkline_edge.telemetry.request_context import current_context
from trunkline_protos.inference_pb2 import DescribeResponse
from trunkline_runtime.config.routes import RouteConfig
from trunkline_runtime.errors import ContextOverflow, TrunklineError

REST_SECONDS = 30
# For a quota or a limit that does not say when it ends.
LONG_REST_SECONDS = 600
MAX_REST_SECONDS = 3600
# Upstreams keep a prompt's cache for about this long after its last use.
AFFINITY_SECONDS = 600
_MAX_CONVERSATIONS = 10_000
# Errors of the 500s from a model that works.
_BAD_OUTPUT = ("fruitless_turn", "broken_call")

_T = TypeVar("_T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Affinity:
    """Identifies a conversation, so that it stays with the model that has its prefix cached."""

    key: int
    # No model has answered in it since it began or was compacted, so none has its cache.
    is_new: bool


class Rests:
    """The models that failed lately, which routes try last."""

    def __init__(self) -> None:
        self._ends: dict[str, float] = {}

    def __contains__(self, model: str) -> bool:
        return model in self._ends and self._ends[model] > time.monotonic()

    def begin(self, model: str, error: TrunklineError) -> None:
        report = report_for(error)
        is_lasting = report.status == 429 and "retry-after" not in report.headers
        asked = LONG_REST_SECONDS if is_lasting else int(report.headers.get("retry-after", 0))
        seconds = min(max(asked, REST_SECONDS), MAX_REST_SECONDS)
        self._ends[model] = time.monotonic() + seconds
        logger.warning("%r failed with %s, so routes try it last for %d s.", model, report.code, seconds)

    def end(self, model: str) -> None:
        self._ends.pop(model, None)


class Routes:
    """The configured routes, with the models that rest and the model of each conversation."""

    def __init__(self, routes: Mapping[str, RouteConfig]) -> None:
        self.models = {name: route.models for name, route in routes.items()}
        # Many a model serves chats and no plain completions, so an editor must not move the agents on.
        self._chat_rests, self._plain_rests = Rests(), Rests()
        self._homes: cachetools.TTLCache[int, str] = cachetools.TTLCache(_MAX_CONVERSATIONS, AFFINITY_SECONDS)

    def plan(self, request: TurnRequest, may_use: Callable[[str], bool], affinity: Affinity) -> "RoutePlan":
        """Orders a route's models for one request, and leaves out those that its key may not use."""
        current_context().route = name = request.model
        # Two models' vectors must never mix.
        listed = self.models[name][:1] if request.conversation.HasField("embedding") else self.models[name]
        if not (models := list(filter(may_use, listed))):
            raise Forbidden(f"This API key may use none of the models of the route {quoted(name)}.")
        home = None if affinity.is_new else self._homes.get(affinity.key)
        rests = self._plain_rests if request.purpose is Purpose.PLAIN else self._chat_rests
        # A model that rests is still tried, but last, so a route never refuses without asking.
        models.sort(key=lambda model: (model in rests, model != home))
        return RoutePlan(models, rests, functools.partial(self._homes.__setitem__, affinity.key))


@dataclass(frozen=True)
class RoutePlan:
    """The models that one request tries, in order. The request's context records who answered."""

    models: Sequence[str]
    rests: Rests = field(default_factory=Rests)
    # Takes the model that answers, with which the conversation then stays.
    settle: Callable[[str], None] = lambda _model: None

    async def probe(self, ask: Callable[[str], Awaitable[_T]]) -> _T:
        """Returns the first answer that `ask` gets for a model's name."""

        async def once(model: str) -> AsyncGenerator[_T, None]:
            yield await ask(model)

        [answer] = [each async for each in self.stream(once, lambda _: True, is_probe=True)]
        return answer

    async def stream(
        self,
        start: Callable[[str], AsyncGenerator[_T, None]],
        is_output: Callable[[_T], bool],
        is_probe: bool,
    ) -> AsyncGenerator[_T, None]:
        """Yields the stream of the first model that gives output. What precedes the output is held back.

        A probe, such as a token count, may not reach the model, so its success says nothing about it.
        """
        context, failures = current_context(), {}
        for position, model in enumerate(self.models, 1):
            held: list[_T] | None = []
            context.has_fallback = any(later not in self.rests for later in self.models[position:])
            try:
                async with aclosing(start(model)) as steps:
                    async for step in steps:
                        if held is not None and not is_output(step):
                            held.append(step)
                            continue
                        if held is not None:
                            context.answered_by, earlier, held = model, held, None
                            context.has_fallback = False
                            if not is_probe:
                                self.rests.end(model)
                                self.settle(model)
                            for each in earlier:
                                yield each
                        yield step
                return
            except TrunklineError as error:
                # It rests even after output, so that the client's retry goes to the next model.
                if is_down := _is_down(error):
                    self.rests.begin(model, error)
                if held is None:
                    raise
                failures[model] = error
                if not (is_down or isinstance(error, ContextOverflow | KeyLimit)):
                    raise _joined(context.route, failures, error) from error
                context.fallbacks[model] = report_for(error).code
        raise _joined(context.route, failures, min(failures.values(), key=_remedy))


def _is_down(error: TrunklineError) -> bool:
    """Whether the model cannot answer any request now: it is down, rate-limited or out of quota."""
    report = report_for(error)
    if isinstance(error, BrokerUnavailable | KeyLimit) or report.code in _BAD_OUTPUT:
        return False
    return report.status == 429 or report.status >= 500 or isinstance(error, NotServed | UnknownModel)


def _remedy(error: TrunklineError) -> tuple[int, int]:
    """Ranks an error by what a client does about it: wait briefly, compact, retry, or give up."""
    report = report_for(error)
    ranks = {"rate_limit_exceeded": 0, "context_length_exceeded": 1, "server_error": 2}
    return ranks.get(report.stream_code, len(ranks)), -(report.context or 0)


def _joined(route: str, failures: Mapping[str, TrunklineError], deciding: TrunklineError) -> TrunklineError:
    """One error that says what each model said. It has the status and the code of the deciding one."""
    if len(failures) == 1:
        return deciding
    said = " ".join(f"{quoted(model)}: {error}" for model, error in failures.items())
    return Relayed(f"No model of the route {quoted(route)} answered. {said}", report_for(deciding))


def describe_route(name: str, models: Sequence[DescribeResponse]) -> DescribeResponse:
    """Describes a route as its first model, with the largest context, since a long prompt moves on."""
    described = DescribeResponse()
    described.CopyFrom(models[0])
    described.model, described.context = name, max(model.context for model in models)
    described.engine, described.device = "Route", ", then ".join(model.model for model in models)
    return described
