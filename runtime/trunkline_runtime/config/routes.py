"""`[routes.NAME]`."""

import difflib
import graphlib
from collections.abc import Mapping

import msgspec

from trunkline_runtime.config.models import ModelConfig
from trunkline_runtime.config.tables import raise_all
from trunkline_runtime.config.upstreams import UpstreamConfig


class RouteConfig(msgspec.Struct, frozen=True):
    """A model name that tries each of `models` in turn."""

    models: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.models:
            raise ValueError('`models` must list the models to try in turn, such as ["coder", "gpt-5.5"].')


def complete_routes(
    routes: Mapping[str, RouteConfig],
    models: Mapping[str, ModelConfig],
    upstreams: Mapping[str, UpstreamConfig],
) -> dict[str, RouteConfig]:
    """The routes, in which aliases and other routes are replaced by their models. Raises ValueError."""
    local = {alias: name for name, model in models.items() for alias in (name, *model.aliases)}
    errors = []
    for name, route in routes.items():
        if not name or name in local:
            errors.append(f"[routes.{name}] needs a name of its own, which no local model or alias has.")
        for model in route.models:
            is_remote = any(upstream.serves(model) for upstream in upstreams.values())
            if not (is_remote or model in local or model in routes):
                patterns = [pattern for upstream in upstreams.values() for pattern in upstream.models]
                errors.append(f"[routes.{name}] {_unknown(model, [*local, *patterns])}")
    raise_all(errors)
    expanded: dict[str, tuple[str, ...]] = {}
    for name in _inner_first(routes):
        lists = (expanded.get(model) or [local.get(model, model)] for model in routes[name].models)
        expanded[name] = tuple(dict.fromkeys(model for each in lists for model in each))
    return {name: RouteConfig(expanded[name]) for name in routes}


def _unknown(model: str, known: list[str]) -> str:
    close = difflib.get_close_matches(model, known, n=1)
    advice = f" Did you mean {close[0]!r}?" if close else ""
    return f"names {model!r}, which has no [models] table and matches no upstream's `models`.{advice}"


def _inner_first(routes: Mapping[str, RouteConfig]) -> list[str]:
    inner = {name: [model for model in route.models if model in routes] for name, route in routes.items()}
    try:
        return list(graphlib.TopologicalSorter(inner).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise ValueError(f"A route cannot lead back to itself: {cycle}. Give it another name.") from error
