"""Shared by the commands that start an agent: finds its program, queries the edge, and execs it."""

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NoReturn
from urllib.parse import urlencode, urlsplit

import msgspec

from trunkline_cli import edge_client
from trunkline_runtime.config import load_config
from trunkline_runtime.errors import StartupError

# Below this, an agent's optional tools and instructions would take too much of the room before a compaction.
_ROOMY_CONTEXT = 60_000
# This is Claude Code's and opencode's own default.
_MAX_OUTPUT_TOKENS = 32_000


class ServedModel(msgspec.Struct):
    slug: str
    context_window: int
    input_modalities: list[str] = msgspec.field(default_factory=lambda: ["text"])

    @property
    def is_roomy(self) -> bool:
        return self.context_window >= _ROOMY_CONTEXT

    @property
    def max_output_tokens(self) -> int:
        return min(_MAX_OUTPUT_TOKENS, self.context_window // 4)


class Catalog(msgspec.Struct):
    models: list[ServedModel]
    # Whether the edge serves web search to this key.
    web_search: bool = False
    warnings: list[str] = []
    # The models that are merely on disk. They come last, and none is a default.
    found: list[str] = []

    def named(self, name: str | None) -> ServedModel | None:
        return next((model for model in self.models if model.slug == name), None)


@dataclass(frozen=True)
class Edge:
    url: str
    key: str | None

    @classmethod
    def at(cls, url: str) -> "Edge":
        url = edge_client.edge_url(url)
        return cls(url, edge_client.find_key(url, load_config(None)))

    def catalog(self, wanted: str | None) -> Catalog:
        """Lists the edge's models, including `wanted` if an upstream serves it without listing it."""
        catalog = self._listed(wanted)
        if catalog.named(wanted) or any(model.slug not in catalog.found for model in catalog.models):
            return catalog
        if catalog.warnings:
            advice = "If an upstream serves models that it does not list, name one with --model."
            raise StartupError(
                "\n".join([f"The edge at {self.url} has no model.", *catalog.warnings, advice])
            )
        if catalog.models:
            raise StartupError(f"Name a model with --model. The edge has: {', '.join(catalog.found)}.")
        raise StartupError(f"The edge at {self.url} has no model yet. Try again once its worker has loaded.")

    def served(self, catalog: Catalog, name: str) -> ServedModel | None:
        """The model of that name. The edge is asked again for one that is not in the catalog."""
        return catalog.named(name) or self._listed(name).named(name)

    def required(self, catalog: Catalog, name: str | None) -> ServedModel:
        """The model of that name, or with none the first."""
        if model := self.served(catalog, name) if name else catalog.models[0]:
            return model
        names = ", ".join(model.slug for model in catalog.models)
        raise StartupError(f"The edge has no model {name!r}. It has: {names}.")

    def _listed(self, wanted: str | None) -> Catalog:
        # A name that it does not know has the edge check the models on disk, which can take a while.
        timeout = None if wanted else edge_client.TIMEOUT_SECONDS
        return edge_client.call(self.url, catalog_path(wanted), Catalog, load_config(None), timeout=timeout)


def explain_missing_search(edge: Edge) -> None:
    print(
        f"The edge at {edge.url} has no web search of its own. To add one, name an MCP tool in its "
        "trunkline.toml: [web_search], with `server` and `tool`. See docs/web-search.md.",
        file=sys.stderr,
    )


def catalog_path(model: str | None, tool_search: bool = False) -> str:
    query = ({"tool_search": "true"} if tool_search else {}) | ({"model": model} if model else {})
    return f"/v1/models?{urlencode(query)}" if query else "/v1/models"


def option_values(options: Sequence[str], long: str, short: str | None = None) -> list[str]:
    """Each value that the option is given, in the same word or the next."""
    values = []
    for option, following in zip(options, [*options[1:], None], strict=False):
        if option in (long, short):
            values += [following] if following else []
        elif option.startswith(f"{long}="):
            values.append(option.removeprefix(f"{long}="))
        elif short and option.startswith(short):
            values.append(option.removeprefix(short).removeprefix("="))
    return values


def find_program(command: str, name: str, package: str) -> str:
    program = shutil.which(command)
    if program is None:
        raise StartupError(f"{name} is not on the PATH. Install it with `npm install -g {package}`.")
    return program


def options_in(args: Sequence[str]) -> list[str]:
    return list(takewhile(lambda arg: arg != "--", args))


def private_file(text: str) -> str:
    """A path for the agent alone. Anyone can read its arguments, and its tools get its environment."""
    with tempfile.TemporaryFile() as file:
        file.write(text.encode())
        file.seek(0)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return f"/dev/fd/{descriptor}"


def bypassing_proxy(environment: Mapping[str, str], edge: Edge) -> dict[str, str]:
    environment = dict(environment)
    is_proxied = any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment)
    if is_proxied and edge_client.is_local(edge.url):
        # An agent would send even loopback traffic, prompts and all, to the proxy.
        exempt = environment.get("NO_PROXY") or environment.get("no_proxy")
        hosts = ",".join(filter(None, [exempt, urlsplit(edge.url).hostname]))
        environment.update(NO_PROXY=hosts, no_proxy=hosts)
    return environment


def exec_agent(program: str, args: Sequence[str], environment: Mapping[str, str], edge: Edge) -> NoReturn:
    """Replaces this process with the agent."""
    try:
        os.execve(program, [program, *args], bypassing_proxy(environment, edge))
    except OSError as error:
        raise StartupError(f"Cannot run {program}: {error.strerror}.") from error
