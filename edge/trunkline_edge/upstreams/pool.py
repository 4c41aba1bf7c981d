"""The configured upstreams, and the choice of one by a model's name."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from trunkline_edge.core.errors import UnknownModel, quoted
from trunkline_edge.upstreams.access import Access, KeyAccess
from trunkline_edge.upstreams.copilot import CopilotAccess, listed_name
from trunkline_edge.upstreams.github import GitHubAccount
from trunkline_edge.upstreams.listing import LISTED_PREFIX, ModelFacts, ModelList
from trunkline_edge.upstreams.model import LearnedQuirks, UpstreamModel
from trunkline_edge.upstreams.quirks import COPILOT_ENDPOINTS
from trunkline_edge.upstreams.transport import Transport, open_transport
from trunkline_edge.upstreams.vendors import vendor_of
from trunkline_protos.inference_pb2 import DescribeResponse
from trunkline_runtime.config import Config, UpstreamConfig
from trunkline_runtime.config.upstreams import fits
from trunkline_runtime.reloading import SharedResources

# The context size when nothing states one. If it is too high, an overflow makes the agent compact.
ASSUMED_CONTEXT = 128_000
_MAX_NAME_CHARACTERS = 256


class Upstream:
    """One configured upstream, with its list of models and what has been learned of them."""

    def __init__(self, transport: Transport, state_dir: Path, delta_interval_ms: float) -> None:
        self.name = transport.name
        self._config = config = transport.config
        self.patterns = config.models
        self._transport = transport
        self._delta_interval_ms = delta_interval_ms
        self._is_copilot = config.kind == "copilot"
        self._access: Access = (
            CopilotAccess(transport, GitHubAccount(transport, state_dir))
            if self._is_copilot
            else KeyAccess(transport)
        )
        self.list = ModelList(transport, self._access)
        self._learned = LearnedQuirks()
        self._exact_names = [name for name in config.models if "*" not in name and "?" not in name]

    def matches(self, name: str) -> bool:
        return 0 < len(name) <= _MAX_NAME_CHARACTERS and self._config.serves(name)

    async def model(self, name: str) -> UpstreamModel:
        await self.list.update(insist=self._is_copilot)
        facts = self._facts(name)
        if not self._has_supported_endpoint(facts):
            raise UnknownModel(
                f"The upstream `{self.name}` serves {quoted(name)} in no API that Trunkline speaks."
            )
        return UpstreamModel(
            self._own_name(name), facts, self._transport, self._access, self._learned, self._delta_interval_ms
        )

    def label(self, name: str) -> str:
        own_name = self._own_name(name)
        is_known = name in self._exact_names or any(
            each + own_name in self.list.models for each in ("", LISTED_PREFIX)
        )
        return own_name if is_known else f"{self.name}/*"

    def _own_name(self, name: str) -> str:
        return listed_name(name, self.list.models) if self._is_copilot else name

    def listed(self, name: str) -> ModelFacts | None:
        return self.list.find(self._own_name(name))

    def _facts(self, name: str) -> ModelFacts:
        facts = self.list.facts(self._own_name(name))
        # Ollama loads the model again for a request that has its own context.
        asked = self._config.ollama_context if facts.server == "ollama" else None
        context = asked or facts.context or self._config.context
        return facts if context == facts.context else replace(facts, context=context)

    def _has_supported_endpoint(self, facts: ModelFacts) -> bool:
        if not self._is_copilot or facts.endpoints is None:
            return True
        return any(f"/{endpoint}" in facts.endpoints for endpoint in COPILOT_ENDPOINTS)

    def names(self, wanted: str = "") -> list[str]:
        listed = [
            name if self.matches(name) else name.removeprefix(LISTED_PREFIX)
            for name, facts in self.list.models.items()
            if facts.is_usable and self._has_supported_endpoint(facts)
        ]
        if self._has_supported_endpoint(self._facts(wanted)):
            listed.append(wanted)
        return list(dict.fromkeys([*self._exact_names, *filter(self.matches, listed)]))

    def idle_patterns(self) -> list[str]:
        names = self.names()
        return [pattern for pattern in self.patterns if not any(fits(name, pattern) for name in names)]

    def describe(self, name: str) -> DescribeResponse:
        """Describes a model. Unknown abilities count as present, since a refused request is adapted."""
        facts = self._facts(name)
        return DescribeResponse(
            model=name,
            context=facts.context or ASSUMED_CONTEXT,
            reasons=facts.efforts != (),
            efforts=facts.efforts,
            sees=facts.sees is not False,
            limits_tools=vendor_of(self._config, facts.server, name).max_tools is not None,
            engine="GitHub Copilot" if self._is_copilot else f"{self._config.kind.capitalize()} API",
            device=f"upstream {self.name}",
        )

    def absence(self) -> str | None:
        """Explains why none of this upstream's models is in the catalog, or returns None if one is."""
        if self.names():
            return None
        if self.list.error:
            return f"No model of `{self.name}` is listed. {self.list.error}"
        listed = ", ".join(map(quoted, list(self.list.models)[:20])) or "none"
        return f"No model of the upstream `{self.name}` matches its `models`. It lists: {listed}."


class UpstreamPool:
    """Routes a model name to its upstream."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self.upstreams = upstreams

    def _owner(self, name: str) -> Upstream | None:
        return next((upstream for upstream in self.upstreams if upstream.matches(name)), None)

    def serves(self, name: str) -> bool:
        return self._owner(name) is not None

    async def model(self, name: str) -> UpstreamModel | None:
        """Returns the model from the first upstream whose patterns match the name."""
        owner = self._owner(name)
        return await owner.model(name) if owner else None

    def label(self, name: str) -> str:
        """Returns a model's metrics label. Unlisted names share one, since a client can make up any."""
        owner = self._owner(name)
        return owner.label(name) if owner else ""

    async def descriptions(self, wanted: str = "") -> list[DescribeResponse]:
        """Describes every model. An upstream that is down gives its configured names and its last list."""
        await asyncio.gather(*(upstream.list.update(insist=True) for upstream in self.upstreams))
        return [
            upstream.describe(name)
            for upstream in self.upstreams
            for name in upstream.names(wanted)
            if self._owner(name) is upstream
        ]

    def absences(self) -> list[str]:
        return [reason for upstream in self.upstreams if (reason := upstream.absence())]

    def patterns(self) -> list[str]:
        return [pattern for upstream in self.upstreams for pattern in upstream.patterns]


@contextlib.asynccontextmanager
async def _connected(
    name: str, settings: UpstreamConfig, state_dir: Path, delta_interval_ms: float
) -> AsyncIterator[Upstream]:
    async with open_transport(name, settings) as transport:
        upstream = Upstream(transport, state_dir, delta_interval_ms)
        try:
            yield upstream
        finally:
            await upstream.list.close()


@contextlib.asynccontextmanager
async def connected_upstreams(
    config: Config, shared: SharedResources | None = None
) -> AsyncIterator[UpstreamPool]:
    """The pools of one `shared` have the same connections, model lists and learned quirks."""
    shared, common = shared or SharedResources(), (config.state_path, config.services.delta_interval_ms)
    async with contextlib.AsyncExitStack() as stack:
        uses = (shared.using(_connected, *entry, *common) for entry in config.upstreams.items())
        yield UpstreamPool([await stack.enter_async_context(use) for use in uses])
