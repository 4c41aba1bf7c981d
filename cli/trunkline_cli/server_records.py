"""The user's servers on this machine, each with a record that it keeps locked while it runs.

The lock ends with its process, so a record that a crash left behind never names someone else's process id.
The records are outside `state_dir`, so that a server is found even while its configuration is broken.
"""

import contextlib
import fcntl
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from trunkline_runtime.config import xdg_folder
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import replace_privately
from trunkline_runtime.locks import locked_folder, wait_for_lock


class ServerRecord(msgspec.Struct, frozen=True):
    pid: int
    port: int
    url: str
    started: float
    config_file: str | None
    control_socket: str
    stop_seconds: float  # the longest that a graceful stop can take
    is_detached: bool
    unit: str | None  # the user's systemd unit that runs it


class Choice(msgspec.Struct, frozen=True):
    """The options that say which server a command means. With none, any does."""

    port: int | None = None
    config_file: Path | None = None
    pid: int | None = None

    def matches(self, server: ServerRecord) -> bool:
        is_its_file = not self.config_file or (
            server.config_file is not None
            and Path(server.config_file).resolve() == self.config_file.resolve()
        )
        return is_its_file and self.port in (None, server.port) and self.pid in (None, server.pid)


def folder() -> Path:
    # Machines may share a home folder, and a process id means nothing on another.
    return xdg_folder("XDG_STATE_HOME", ".local/state") / "trunkline" / "servers" / socket.gethostname()


def log_path(port: int) -> Path:
    return folder() / f"{port}.log"


def _record_path(port: int) -> Path:
    return folder() / f"{port}.json"


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        folder().parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked_folder(folder()):
            yield
    except OSError as error:
        raise StartupError(f"Cannot write to {folder()}: {error.strerror}. Set XDG_STATE_HOME.") from error


def check_free(port: int) -> None:
    """Raises StartupError if a server has the port. It may still be downloading, and not listen yet."""
    for server in running(Choice(port)):
        raise StartupError(
            f"Trunkline already runs at {server.url}, as process {server.pid}. "
            "Stop it with `trunkline stop`, or choose another --port."
        )


@contextlib.contextmanager
def registered(server: ServerRecord) -> Iterator[None]:
    """Makes this process known as that server for the block."""
    with contextlib.ExitStack() as held:
        with _writing():
            check_free(server.port)
            for path in folder().glob("*.json"):
                if not (_is_locked(path) or path.with_suffix(".log").exists()):
                    path.unlink()
            replace_privately(path := _record_path(server.port), msgspec.json.encode(server))
            wait_for_lock(held.enter_context(path.open()))
        yield


def _is_locked(path: Path) -> bool:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def known(choice: Choice) -> dict[ServerRecord, bool]:
    """The matching servers, the oldest first, and whether each still runs."""
    found = {}
    for path in folder().glob("*.json"):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            # The lock is tested first: a record that is read after it is never older than the lock's holder.
            is_running = _is_locked(path)
            found[msgspec.json.decode(path.read_bytes(), type=ServerRecord)] = is_running
    return {each: found[each] for each in sorted(found, key=lambda s: s.started) if choice.matches(each)}


def running(choice: Choice) -> list[ServerRecord]:
    return [server for server, is_running in known(choice).items() if is_running]


def only(servers: Sequence[ServerRecord]) -> ServerRecord | None:
    if len(servers) > 1:
        ports = " or ".join(f"--port {server.port}" for server in servers)
        raise StartupError(f"{len(servers)} servers run. Choose one with {ports}.")
    return servers[0] if servers else None
