"""The toolbroker's metrics. Only configured servers get a label, since a request can make up others."""

import time
from collections.abc import Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline_protos.toolbroker_pb2 import CallRequest, CallResponse, ServerStatus
from trunkline_runtime.reloading import Generations
from trunkline_runtime.telemetry import SECONDS_BUCKETS, Telemetry
from trunkline_toolbroker.servers.registry import Registry

REQUEST_METHODS = ("Offer", "Resolve", "ListTools", "Call", "AskApproval", "SettleApprovals", "Reconnect")
_OTHER_SERVER = "(other)"


class BrokerMetrics(Collector):
    def __init__(self, telemetry: Telemetry, servers: Generations[Registry]) -> None:
        registry = telemetry.registry
        self._servers = servers
        self.unresolved_calls = Counter(
            "trunkline_unresolved_calls", "Calls whose name gave no single tool.", registry=registry
        )
        self._calls = Counter(
            "trunkline_mcp_calls", "Finished calls of MCP tools.", ["server", "outcome"], registry=registry
        )
        self._seconds = Histogram(
            "trunkline_mcp_call_seconds",
            "How long calls of MCP tools took.",
            ["server"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        registry.register(self)

    async def counted_call(self, call: CallRequest) -> CallResponse:
        is_configured = self._servers.current.is_configured(call.server)
        server = call.server.label if is_configured else _OTHER_SERVER
        started, outcome = time.monotonic(), "cancelled"
        try:
            with self._servers.leased() as servers:
                response = await servers.call(call)
            outcome = "error" if response.is_error else "ok"
            return response
        finally:
            self._calls.labels(server, outcome).inc()
            self._seconds.labels(server).observe(time.monotonic() - started)

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "trunkline_mcp_server_state", "1 for the state that a server is in.", labels=["server", "state"]
        )
        for status in self._servers.current.statuses():
            for name, state in ServerStatus.State.items():
                states.add_metric([status.label, name.removeprefix("STATE_").lower()], status.state == state)
        yield states
