"""The worker's metrics. They are read from the scheduler's own counts at each scrape."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline_protos.inference_pb2 import StatsResponse
from trunkline_runtime.calls import CallObserver
from trunkline_runtime.telemetry import Telemetry

# The help text of each counter, by its field in StatsResponse.
_TOTALS = {
    "input_tokens": "Prompt tokens, cached ones included.",
    "cached_tokens": "Prompt tokens that were not computed again.",
    "output_tokens": "Tokens written.",
    "drafted_tokens": "Tokens that drafts proposed.",
    "accepted_tokens": "Drafted tokens that the model confirmed.",
    "idle_prefill_tokens": "Tokens that were prefilled while idle.",
    "idle_prefill_used_tokens": "Tokens from idle prefill that a prompt then started with.",
}


class _StatsCollector(Collector):
    def __init__(self, model: str, stats: Callable[[], StatsResponse]) -> None:
        self._model = model
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for field, meaning in _TOTALS.items():
            total = CounterMetricFamily(f"trunkline_worker_{field}", meaning, labels=["model"])
            total.add_metric([self._model], getattr(stats, field))
            yield total
        yield self._gauge("trunkline_queue_depth", "Turns that wait for a place in the batch.", stats.waiting)
        yield self._gauge("trunkline_running_turns", "Turns in the batch.", stats.running)

    def _gauge(self, name: str, meaning: str, value: int) -> Metric:
        gauge = GaugeMetricFamily(name, meaning, labels=["model"])
        gauge.add_metric([self._model], value)
        return gauge


def observe_worker(
    telemetry: Telemetry | None, service_name: str, model: str, stats: Callable[[], StatsResponse]
) -> CallObserver:
    """Registers the worker's metrics, and returns the interceptor that observes its gRPC calls."""
    telemetry = telemetry or Telemetry("inference")
    telemetry.registry.register(_StatsCollector(model, stats))
    return CallObserver(telemetry, service_name, ["Generate", "CountTokens"])
