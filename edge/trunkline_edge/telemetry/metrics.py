"""The edge's own metrics. No label takes a value that a client chose."""

import re
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline_edge.telemetry.request_context import RequestContext, TurnRecord
from trunkline_runtime.telemetry import SECONDS_BUCKETS

# A type is labelled by the first of these that it starts with, since Anthropic's types end in a date.
_LEFT_OUT_KINDS = re.compile(
    "web_search|web_fetch|file_search|image_generation|code_interpreter|code_execution|computer|local_shell"
    "|tool_search|input_file|input_audio|file|document"
)
# Requests are counted in batches. One at a time takes several times as long, with cold CPU caches.
_BATCH_REQUESTS = 32


class EdgeMetrics(Collector):
    """The edge's Prometheus metrics.

    It is not thread-safe, so its registry must be read on the event loop.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        self.num_running = 0
        self._uncounted: list[tuple[RequestContext, float]] = []
        # This collector is registered first, so that a scrape flushes the batch before it reads the rest.
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"trunkline_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"trunkline_{name}", meaning, labels, registry=registry, buckets=SECONDS_BUCKETS)

        self._requests = counter("requests", "Finished requests.", "api", "model", "outcome", "error")
        self._seconds = histogram("request_seconds", "How long requests took.", "api", "model")
        self._first_token = histogram("first_token_seconds", "The wait for a turn's first output.", "model")
        self._input = counter("input_tokens", "Prompt tokens, cached ones included.", "model")
        self._cached = counter("cached_tokens", "Prompt tokens that were not computed again.", "model")
        self._output = counter("output_tokens", "Tokens written, reasoning included.", "model")
        self._calls = counter("tool_calls", "Tool calls that models made.", "model")
        self._repairs = counter("repairs", "Calls whose name or arguments were repaired.", "model", "part")
        self._repair_kinds = counter("output_repairs", "Repairs of a model's output.", "model", "kind")
        self._retries = counter("turn_retries", "Times that a model was asked again.", "model", "kind")
        self._left_out = counter("left_out", "Turns with a tool or part that the model did not get.", "type")
        self._upstream_failures = counter("upstream_failures", "Tries that failed.", "upstream", "reason")

    def add(self, context: RequestContext, seconds: float) -> None:
        self._uncounted.append((context, seconds))
        if len(self._uncounted) >= _BATCH_REQUESTS:
            self._catch_up()

    def collect(self) -> Iterator[Metric]:
        self._catch_up()
        yield GaugeMetricFamily("trunkline_running_requests", "Requests being served.", self.num_running)

    def _catch_up(self) -> None:
        while self._uncounted:
            self._count(*self._uncounted.pop())

    def _count(self, context: RequestContext, seconds: float) -> None:
        self._requests.labels(context.api, context.model, context.outcome, context.error_code).inc()
        self._seconds.labels(context.api, context.model).observe(seconds)
        for upstream, reason in context.upstream_failures:
            self._upstream_failures.labels(upstream, reason).inc()
        if context.turn:
            self._count_turn(context.model, context.turn)

    def _count_turn(self, model: str, turn: TurnRecord) -> None:
        if turn.first_token_seconds is not None:
            self._first_token.labels(model).observe(turn.first_token_seconds)
        self._input.labels(model).inc(turn.input_tokens)
        self._cached.labels(model).inc(turn.cached_tokens)
        self._output.labels(model).inc(turn.output_tokens)
        if turn.calls:
            self._calls.labels(model).inc(turn.calls)
        for part in _repaired_parts(turn):
            self._repairs.labels(model, part).inc()
        for kind, count in turn.repair_counts.items():
            self._repair_kinds.labels(model, kind).inc(count)
        for kind, count in turn.retry_counts.items():
            self._retries.labels(model, kind).inc(count)
        for kind in {_kind_of(left_out) for left_out in turn.left_out}:
            self._left_out.labels(kind).inc()


def _repaired_parts(turn: TurnRecord) -> Iterator[str]:
    for repair in turn.repairs:
        if repair.written_name != repair.name:
            yield "name"
        if repair.has_new_arguments:
            yield "arguments"


def _kind_of(left_out: str) -> str:
    known = _LEFT_OUT_KINDS.match(left_out)
    return known[0] if known else "other"
