"""`trunkline logs --prompts`: shows the capture of this key's requests, and starts one."""

import time
from pathlib import Path

import msgspec

from trunkline_cli import edge_client
from trunkline_cli.printing import harmless, say
from trunkline_edge.telemetry.capture_text import CaptureState, RequestText
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import replace_privately

_POLL_SECONDS = 0.5


def show_prompts(url: str, config: Config, folder: Path | None, *, follows: bool) -> None:
    """With `follows`, it starts a capture unless one is on, and shows each request once that has ended."""
    state = edge_client.call(url, "/capture", CaptureState, config)
    if follows and not state.is_on:
        state = edge_client.call(url, "/capture", CaptureState, config, body={})
    if state.ends is None:
        say("No prompt is being kept. `trunkline logs --prompts --follow` captures the next requests.")
        return
    if state.is_on:
        limits = f"up to {state.max_requests} requests, until {_clock(state.ends)}"
        say(f"Capturing for the key {harmless(state.key)}: {limits}.")
    shown: set[float] = set()
    while True:
        for each in state.requests:
            if each.started not in shown and not (follows and each.outcome == "running"):
                shown.add(each.started)
                _show(edge_client.call(url, f"/capture/{each.number}", RequestText, config), folder)
        if not (follows and (state.is_on or any(each.started not in shown for each in state.requests))):
            break
        time.sleep(_POLL_SECONDS)
        state = edge_client.call(url, "/capture", CaptureState, config)
    if not state.is_on:
        erasure = f"The server erases it at {_clock(state.erased)}." if state.erased else "It is erased."
        say(f"\nThe capture has ended. {erasure}")


def _show(request: RequestText, folder: Path | None) -> None:
    facts = (_clock(request.started), request.api, request.model, request.outcome, f"[{request.id}]")
    say(harmless(f"\n=== Request {request.number}: {' '.join(filter(None, facts))}"))
    if request.is_cut:
        say("The capture ran out of room, so some of its text is missing.")
    if folder:
        say(f"Saved. Replay it with `trunkline explain {_save(request, folder)}`.")
        return
    parts = [("The client sent", request.body)]
    for each in request.generations:
        title = (
            f"Request to {each.upstream}, for {each.model}" if each.upstream else f"Prompt for {each.model}"
        )
        parts += [(title, each.prompt), ("Raw reply", each.reply)]
    parts += [(f"Call of {call.name}", call.arguments) for call in request.calls]
    parts += [("Error", request.error)] if request.error else []
    for title, text in parts:
        say(harmless(f"--- {title}\n{text}"))


def _save(request: RequestText, folder: Path) -> Path:
    path = (
        folder
        / f"capture-{time.strftime('%Y%m%d-%H%M%S', time.localtime(request.started))}-{request.number}.json"
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_privately(path, msgspec.json.format(msgspec.json.encode(request)))
    except OSError as error:
        raise StartupError(f"Cannot write to {folder}: {error.strerror}.") from error
    return path


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))
