"""Keeps the switcher's found models in step with the stores, so that a new one needs no reload."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping

from trunkline_cli.models.found import Inspection
from trunkline_cli.models.launches import PreparedModel
from trunkline_cli.serve import preparing
from trunkline_cli.serve.supervisor import Commands
from trunkline_cli.serve.switching.switcher import FAILURE_SECONDS, ModelSwitcher
from trunkline_cli.serve.switching.workers import reclaimable_bytes
from trunkline_inference.models import installer
from trunkline_inference.models.hardware import Hardware, detect_hardware
from trunkline_inference.models.stores import StoredModel, stored_models
from trunkline_runtime.errors import StartupError

logger = logging.getLogger(__name__)


class ModelFinder:
    def __init__(
        self,
        switcher: ModelSwitcher,
        commands: Commands,
        workers: int,
        hardware: Callable[[], Hardware | None],
    ) -> None:
        """`hardware` gives the machine as it was before a configured model took memory, if there is one."""
        self._switcher = switcher
        self._commands = commands
        self._workers = workers
        self._configured_hardware = hardware
        self._hardware: Hardware | None = None
        self._outcomes: dict[StoredModel, PreparedModel | str] = {}
        self._inspected_at = 0.0
        self._memory_gb = commands.config.memory_gb
        self._refresh: asyncio.Task[None] | None = None

    async def find(self, wanted: str = "") -> Mapping[str, str]:
        """Brings the switcher up to date, and returns why each of the other stored models cannot run."""
        if self._refresh and not self._refresh.done():
            await asyncio.wait([self._refresh])  # it may have looked too early
        if not self._refresh or self._refresh.done():
            self._refresh = asyncio.create_task(self._look(wanted))
        # A caller that leaves does not waste the work.
        await asyncio.shield(self._refresh)
        return {model.name: why for model, why in self._outcomes.items() if isinstance(why, str)}

    async def close(self) -> None:
        if self._refresh:
            self._refresh.cancel()
            await asyncio.wait([self._refresh])

    async def _look(self, wanted: str) -> None:
        config = self._commands.config
        stored = list((await asyncio.to_thread(stored_models)).values()) if config.find_models else []
        known = dict(self._outcomes) if config.memory_gb == self._memory_gb else {}
        # The memory or the engine that a model lacked may be there by now.
        if wanted and time.monotonic() - self._inspected_at > FAILURE_SECONDS:
            known = {m: each for m, each in known.items() if m.name != wanted or not isinstance(each, str)}
        if new := [model for model in stored if model not in known]:
            known |= await self._inspect(new)
        self._outcomes, self._memory_gb = {model: known[model] for model in stored}, config.memory_gb
        self.offer()

    def offer(self) -> None:
        """Gives the switcher the models that can run, but none whose name the configuration has."""
        config, configured = self._commands.config, self._switcher.configured
        names = {
            *config.models,
            *config.routes,
            *(a for each in config.models.values() for a in each.aliases),
        }
        names.update(model.launch.name for model in configured)
        found = [
            prepared
            for model, prepared in self._outcomes.items()
            if not isinstance(prepared, str) and model.name not in names
        ]
        self._switcher.offer_found(found if config.find_models else [])

    async def _inspect(self, models: list[StoredModel]) -> Mapping[StoredModel, PreparedModel | str]:
        # Without the set-up script, an engine that is not installed counts as missing.
        environment = {**os.environ, installer.SETUP_VARIABLE: "", "HF_HUB_OFFLINE": "1"}
        try:
            self._hardware = (
                self._hardware or self._configured_hardware() or await asyncio.to_thread(detect_hardware)
            )
            reclaimable = reclaimable_bytes(self._switcher.loaded)
            job = Inspection(models, self._workers, self._commands.config, self._hardware, reclaimable, True)
            return await preparing.run_apart(job, logger.info, environment)
        except StartupError as error:
            logger.warning("The models on disk could not be checked. %s", error)
            return dict.fromkeys(models, str(error))
        finally:
            self._inspected_at = time.monotonic()
