"""The services behind the edge, connected for as long as it runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from trunkline_edge.auth.keyring import Keyring
from trunkline_edge.core.grpc_channel import ServiceChannel
from trunkline_edge.files.reader import FileReader
from trunkline_edge.http.shutdown import SHUTTING_DOWN, Drain
from trunkline_edge.model_routes import Routes
from trunkline_edge.store.responses import ResponseStore, opened_store
from trunkline_edge.telemetry.recent_turns import Monitor
from trunkline_edge.toolbroker_client import RemoteBroker
from trunkline_edge.turn.tool_offers import Offers
from trunkline_edge.upstreams.pool import UpstreamPool, connected_upstreams
from trunkline_edge.workers.pool import WorkerPool, connected_workers
from trunkline_runtime.config import Config
from trunkline_runtime.config.web_search import WebSearchConfig
from trunkline_runtime.tasks import in_background
from trunkline_runtime.telemetry import Telemetry


@dataclass(frozen=True)
class Services:
    """Everything that the routes share: clients of the other services, keys, telemetry and the store."""

    broker: RemoteBroker
    offers: Offers
    workers: WorkerPool
    upstreams: UpstreamPool
    keys: Keyring
    monitor: Monitor
    telemetry: Telemetry
    store: ResponseStore
    routes: Routes
    web_search: WebSearchConfig | None
    # False if the edge serves only upstreams.
    needs_workers: bool
    drain: Drain
    # Resolves when the shutdown's drain is over, and the turns that still run must end.
    stopping: asyncio.Future[None]
    files: FileReader = field(default_factory=FileReader)

    def problem(self) -> str | None:
        """Why the edge cannot answer, or None if it can."""
        if self.drain.has_begun:
            return SHUTTING_DOWN
        return self.broker.connection.problem or (self.workers.problem() if self.needs_workers else None)

    def connections(self) -> dict[str, ServiceChannel]:
        """The channel to each gRPC service, by display name."""
        return {"toolbroker": self.broker.connection, **self.workers.connections()}

    def warnings(self) -> list[str]:
        """Problems that do not keep the edge from answering, such as a version mismatch."""
        found = (
            connection.version_warning
            for connection in self.connections().values()
            if connection.problem is None
        )
        return sorted(set(filter(None, found))) + self.workers.warnings() + self.store.warnings()


@contextlib.asynccontextmanager
async def connected(
    config: Config, keys: Keyring, toolbroker: str, addresses: Sequence[str], switchboard: str | None = None
) -> AsyncIterator[Services]:
    state_dir = config.state_path
    broker = RemoteBroker(toolbroker, config)
    try:
        async with (
            in_background(broker.watch()),
            connected_workers(config, addresses, switchboard) as workers,
            connected_upstreams(config) as upstreams,
            opened_store(config.store, state_dir) as store,
        ):
            yield Services(
                broker,
                Offers(broker),
                workers,
                upstreams,
                keys,
                Monitor(),
                Telemetry("edge"),
                store,
                routes=Routes(config.routes),
                web_search=config.web_search,
                needs_workers=not (workers.is_empty and config.upstreams),
                drain=Drain(),
                stopping=asyncio.get_running_loop().create_future(),
            )
    finally:
        await broker.connection.channel.close()
