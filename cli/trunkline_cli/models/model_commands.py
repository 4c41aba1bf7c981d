"""`trunkline pull`, `models` and `unload`."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from trunkline_cli import edge_client
from trunkline_cli.models.pull_progress import Progress
from trunkline_cli.printing import print_table, say
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError
from trunkline_runtime.logs import configure_logging


class _Served(msgspec.Struct):
    name: str
    aliases: list[str]
    state: str
    context: int
    engine: str
    device: str
    failure: str
    store: str = ""


class _Listing(msgspec.Struct):
    models: list[_Served]


class _Unloaded(msgspec.Struct):
    unloaded: list[str]


def pull(config: Config, names: Sequence[str]) -> None:
    from trunkline_cli.models import preparation
    from trunkline_cli.models.drafter_choice import check_drafter
    from trunkline_cli.models.engine_choice import settle_engine
    from trunkline_cli.models.wanted import wanted_models
    from trunkline_inference.models import hub_cache, plans
    from trunkline_inference.models.hardware import detect_hardware

    configure_logging("pull")
    wanted = [model for name in names or [""] for model in wanted_models(config, name, None, say)]
    if not wanted:
        raise StartupError("The configuration has no model with a `source`. Name one: `pull org/repo`.")
    hardware, progress = detect_hardware(), Progress()
    for model in wanted:
        with preparation.naming_failures(model.name):
            plan = plans.make_plan(model.source, hardware, model.settings.projector)
            plan = settle_engine(plan, hardware, say)
            plans.check_plan(plan, devices=())
            drafter = check_drafter(model, plan, hardware.gpus or (hardware.host,), 1, say)
        if not isinstance(plan.source, Path):
            progress.expect(hub_cache.blob_folder(plan.source), plan.download_size)
        fetched = preparation.fetch(model, plan, drafter, config, progress.say)
        progress.say(f"{model.name} is ready in {fetched.model}")


def unload(config: Config, url: str, name: str | None) -> None:
    # There is no timeout, since unloading waits for the running turns.
    answer = edge_client.call(url, "/local-models/unload", _Unloaded, config, {"model": name}, timeout=None)
    nothing = f"{name} is not loaded." if name else "No model that `serve` runs is loaded."
    say(f"Unloaded {', '.join(answer.unloaded)}." if answer.unloaded else nothing)


def show_models(config: Config, url: str) -> None:
    try:
        served = edge_client.call(url, "/local-models", _Listing, config, timeout=None).models
    except edge_client.NoEdge:
        say(f"No server answers at {url}. {edge_client.own_server_advice(url)}".rstrip())
        _show_files(config)
        return
    if not served:
        say("The server has no local model.")
        return
    rows = [
        (
            m.name,
            m.state,
            f"{m.context:,}" if m.context else "",
            m.engine,
            m.device,
            m.store,
            ", ".join(m.aliases),
        )
        for m in served
    ]
    print_table(("MODEL", "STATE", "CONTEXT", "ENGINE", "DEVICE", "FOUND IN", "ALIASES"), rows)
    for model in served:
        if model.failure:
            say(f"\n{model.failure}")


def _show_files(config: Config) -> None:
    from trunkline_cli.models.found import Inspection
    from trunkline_inference.models.hardware import detect_hardware
    from trunkline_inference.models.sizes import format_size
    from trunkline_inference.models.stores import stored_models

    rows = [(n, m.source or f"workers at {m.workers}", _on_disk(config, n)) for n, m in config.models.items()]
    if rows:
        print_table(("MODEL", "SOURCE", "ON DISK"), rows)
    outcomes = Inspection(list(stored_models().values()), 1, config, detect_hardware()).run()
    found = [
        (model.name, model.store, prepared.launch.engine.value, format_size(model.size))
        for model, prepared in outcomes.items()
        if not isinstance(prepared, str)
    ]
    if found:
        print_table(("MODEL", "FOUND IN", "ENGINE", "SIZE"), found, num_figures=1)
    if num_refused := len(outcomes) - len(found):
        say(f"\n{num_refused} more on disk cannot run here. `trunkline doctor --model NAME` says why.")
    if not (rows or outcomes):
        say("No model is downloaded. `trunkline pull` gets the one that suits this machine.")


def _on_disk(config: Config, name: str) -> str:
    from trunkline_cli.models.wanted import wanted_models
    from trunkline_inference.models import hub, plans
    from trunkline_inference.models.sizes import format_size

    if config.models[name].source is None:
        return ""
    try:
        source = wanted_models(config, name, None, say)[0].source
        files = plans.local_files(source) if isinstance(source, Path) else hub.downloaded_files(source)
    except (StartupError, OSError):
        return "not found"
    return format_size(sum(files.values())) if files else "not downloaded"
