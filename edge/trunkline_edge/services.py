"""The services behind the edge, connected for as long as it runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from trunkline_edge.auth.caller import Caller
from trunkline_edge.auth.keyring import Keyring
from trunkline_edge.core.grpc_channel import ServiceChannel
from trunkline_edge.files.reader import FileReader
from trunkline_edge.http.shutdown import SHUTTING_DOWN, Drain
from trunkline_edge.idle_prefill import IdlePrefill
from trunkline_edge.model_routes import Routes
from trunkline_edge.store.responses import ResponseStore, opened_store
from trunkline_edge.telemetry.ledger import opened_ledger
from trunkline_edge.telemetry.recent_turns import Monitor
from trunkline_edge.toolbroker_client import RemoteBroker
from trunkline_edge.turn.tool_offers import Offers
from trunkline_edge.upstreams.pool import UpstreamPool, connected_upstreams
from trunkline_edge.workers.pool import WorkerPool, connected_workers
from trunkline_runtime.config import Config
from trunkline_runtime.config.web_search import WebSearchConfig
from trunkline_runtime.reloading import Generations, SharedResources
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
    idle_prefill: IdlePrefill
    web_search: WebSearchConfig | None
    drain: Drain
    # Resolves when the shutdown's drain is over, and the turns that still run must end.
    stopping: asyncio.Future[None]
    files: FileReader
    config: Config
    # Yields the services of the newest configuration, and keeps them open for the block.
    latest: Callable[[], AbstractContextManager["Services"]]

    @property
    def needs_workers(self) -> bool:
        """False if the edge serves only upstreams."""
        return not (self.workers.is_empty and self.config.upstreams)

    def problem(self) -> str | None:
        """Why the edge cannot answer, or None if it can."""
        if self.drain.has_begun:
            return SHUTTING_DOWN
        return self.broker.connection.problem or (self.workers.problem() if self.needs_workers else None)

    def search_for(self, caller: Caller) -> WebSearchConfig | None:
        """The web search, if it is set up and the key may use its MCP server."""
        search = self.web_search
        return search if search and caller.grant.allows_server(search.server) else None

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
) -> AsyncIterator[Generations[Services]]:
    """What `configured` builds follows each reload. All else lasts as long as the edge."""
    broker, shared = RemoteBroker(toolbroker, config), SharedResources()
    offers, telemetry, files = Offers(broker), Telemetry("edge"), FileReader()
    drain, stopping = Drain(), asyncio.get_running_loop().create_future()

    @contextlib.asynccontextmanager
    async def configured(config: Config) -> AsyncIterator[Services]:
        async with (
            connected_workers(config, addresses, switchboard, shared) as workers,
            connected_upstreams(config, shared) as upstreams,
            contextlib.aclosing(IdlePrefill(workers, offers, lambda key: keys.caller(key).may_use)) as idle,
        ):
            yield Services(
                broker,
                offers,
                workers,
                upstreams,
                keys,
                monitor,
                telemetry,
                store,
                routes=Routes(config.routes),
                idle_prefill=idle,
                web_search=config.web_search,
                drain=drain,
                stopping=stopping,
                files=files,
                config=config,
                latest=generations.leased,
            )

    def on_reload(config: Config) -> None:
        keys.follow_aliases(config)
        monitor.ledger.prices = config.prices

    generations: Generations[Services] = Generations(configured, config, on_reload)
    try:
        async with (
            in_background(broker.watch()),
            opened_store(config.store, config.state_path) as store,
            opened_ledger(store.usage, config.prices) as ledger,
        ):
            monitor = Monitor(ledger)
            async with generations:
                yield generations
    finally:
        await broker.connection.channel.close()
