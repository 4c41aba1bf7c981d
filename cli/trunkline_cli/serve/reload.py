"""`trunkline reload`, within `serve`: checks and prepares everything first, and then switches all at once."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from trunkline_cli.models.launches import PreparedModel
from trunkline_cli.models.wanted import WantedModel, wanted_models
from trunkline_cli.printing import Say
from trunkline_cli.serve import preparing
from trunkline_cli.serve.config_link import ConfigLink, reload_services
from trunkline_cli.serve.flags import ServeFlags
from trunkline_cli.serve.supervisor import Commands
from trunkline_cli.serve.switching.service import idle_seconds
from trunkline_cli.serve.switching.switcher import ModelSwitcher
from trunkline_cli.serve.switching.workers import reclaimable_bytes
from trunkline_inference.models.hardware import Hardware, detect_hardware
from trunkline_runtime.config import Config
from trunkline_runtime.config.variables import named_variables
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text

# Open sockets, channels and files depend on these. Every other key is applied.
RESTART_KEYS = ("host", "port", "state_dir", "store", "services")
# A worker takes these as it starts. They are not worth the cache of one that runs.
_NEXT_LOAD_KEYS = ("memory_gb", "parked_gb", "disk_cache_gb")


@dataclass(frozen=True)
class _Recipe:
    """All that the user has said about a model's workers. While it stays the same, they go on running."""

    wanted: WantedModel
    texts: list[str | None]

    @classmethod
    def of(cls, model: WantedModel) -> "_Recipe":
        files = (model.settings.template_file, model.settings.instructions_file)
        # Only the edge knows aliases.
        settings = msgspec.structs.replace(model.settings, aliases=())
        wanted = replace(model, settings=settings)
        return cls(wanted, [_text(file) for file in files if file])


def _text(file: str) -> str | None:
    """None if it cannot be read, which the model's preparation reports with any other errors."""
    try:
        return read_text(Path(file))
    except StartupError:
        return None


@dataclass(frozen=True)
class LocalModels:
    """The models of one configuration, under the names that they were wanted by."""

    recipes: Mapping[str, _Recipe]
    prepared: Mapping[str, PreparedModel]
    # As it was before any model had taken memory. None until one is wanted.
    hardware: Hardware | None

    @classmethod
    def at_start(cls, config: Config, flags: ServeFlags, say: Say) -> "LocalModels":
        if not (wanted := wanted_models(config, flags.model, flags.context, say)):
            return cls({}, {}, None)
        from trunkline_cli.models.preparation import prepare

        prepared = prepare(wanted, flags.workers, config, say, hardware := detect_hardware())
        recipes = {model.name: _Recipe.of(model) for model in wanted}
        return cls(recipes, dict(zip(recipes, prepared, strict=True)), hardware)


class Reloader:
    def __init__(
        self,
        flags: ServeFlags,
        commands: Commands,
        models: LocalModels,
        switcher: ModelSwitcher,
        links: Mapping[str, ConfigLink],
    ) -> None:
        self._flags = flags
        self._commands = commands
        self._models = models
        self._switcher = switcher
        self._links = links
        self._lock = asyncio.Lock()
        self.awaiting_restart: list[str] = []

    @property
    def hardware(self) -> Hardware | None:
        return self._models.hardware

    async def reload(self, tell: Say) -> list[str]:
        """Returns what has changed. Raises StartupError, and then nothing has."""
        async with self._lock:
            old, edited = self._commands.config, await asyncio.to_thread(self._flags.load_config)
            new = msgspec.structs.replace(edited, **{key: getattr(old, key) for key in RESTART_KEYS})
            before, models = self._models, await self._prepare(old, new, tell)
            stale = [name for name, was in before.recipes.items() if models.recipes.get(name) != was]

            def apply() -> None:
                self._commands.config, self._models = new, models
                self.awaiting_restart = _differing(old, edited, RESTART_KEYS)
                names = {before.prepared[name].launch.name for name in stale}
                self._switcher.reconfigure(list(models.prepared.values()), names, idle_seconds(new))

            # Once the services are asked, they must be told the outcome, even if the command has gone.
            switching = asyncio.create_task(reload_services(self._links, new, apply))
            try:
                await asyncio.shield(switching)
            finally:
                await asyncio.wait([switching])
        changes = list(_changes(old, new))
        changes += [
            f"{name} is unloaded after its running turns"
            + (", and loads anew on its next request." if name in models.recipes else ".")
            for name in stale
        ]
        return [*(changes or ["Nothing that can be reloaded has changed."]), *self._restart_advice(old, new)]

    async def _prepare(self, old: Config, new: Config, tell: Say) -> LocalModels:
        known, flags = self._models, self._flags
        wanted = await asyncio.to_thread(wanted_models, new, flags.model, flags.context, lambda _: None)
        # The default model was chosen for the memory that was free, which it has taken since.
        if _has_default(wanted) and _has_default(kept := [each.wanted for each in known.recipes.values()]):
            wanted = kept
        recipes = {model.name: _Recipe.of(model) for model in wanted}
        fresh = [
            model
            for model in wanted
            if known.recipes.get(model.name) != recipes[model.name] or old.memory_gb != new.memory_gb
        ]
        prepared, hardware = dict(known.prepared), known.hardware
        if fresh:
            hardware = hardware or await asyncio.to_thread(detect_hardware)
            job = preparing.Job(fresh, flags.workers, new, hardware, reclaimable_bytes(self._switcher.loaded))
            ready = await preparing.run_apart(job, tell)
            prepared.update(zip((model.name for model in fresh), ready, strict=True))
        return LocalModels(recipes, {name: prepared[name] for name in recipes}, hardware)

    def _restart_advice(self, old: Config, new: Config) -> Iterator[str]:
        if self._switcher.loaded and (keys := _differing(old, new, _NEXT_LOAD_KEYS)):
            yield f"A loaded model takes {', '.join(keys)} at its next load."
        edited = (
            name for name, model in new.models.items() if model.source and model != old.models.get(name)
        )
        if unserved := [name for name in edited if name not in self._models.recipes]:
            yield f"Needs a restart without --model, which serves one model alone: {', '.join(unserved)}."
        if self.awaiting_restart:
            yield f"Needs a restart: {', '.join(self.awaiting_restart)}."
        if unset := sorted(named_variables(new) - os.environ.keys()):
            yield f"Needs a restart with {', '.join(unset)} set, which the server's environment lacks."


def _has_default(models: Sequence[WantedModel]) -> bool:
    return any(model.is_default for model in models)


def _differing(old: Config, new: Config, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if getattr(old, key) != getattr(new, key)]


def _changes(old: Config, new: Config) -> Iterator[str]:
    """Names each key and named table that differs. Values are left out, since some are secret."""
    for key in Config.__struct_fields__:
        was, now = getattr(old, key), getattr(new, key)
        if not (isinstance(was, dict) and isinstance(now, dict)):
            yield from [f"Changed {key}."] if was != now else []
            continue
        for name in was | now:
            if was.get(name) != now.get(name):
                verb = "Added" if name not in was else "Changed" if name in now else "Removed"
                yield f"{verb} [{key}.{name}]."
        # The first upstream that matches serves a name.
        if [name for name in was if name in now] != [name for name in now if name in was]:
            yield f"Changed the order of {key}."
