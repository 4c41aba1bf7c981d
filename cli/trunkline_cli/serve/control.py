"""The messages between `trunkline serve` and the commands that control it: JSON lines on a private socket."""

import socket
from collections.abc import Iterator
from typing import Literal

import msgspec

from trunkline_cli.server_records import ServerRecord
from trunkline_runtime.errors import StartupError

Request = Literal["status", "reload"]


class Line(msgspec.Struct):
    """Text for the user."""

    text: str
    is_error: bool = False
    is_last: bool = False


def ask(server: ServerRecord, request: Request, timeout: float | None) -> Iterator[str]:
    """Yields the lines of the server's answer as they come. Raises StartupError."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(server.control_socket)
            connection.sendall(f"{request}\n".encode())
            for encoded in connection.makefile("rb"):
                line = msgspec.json.decode(encoded, type=Line)
                if line.is_error:
                    raise StartupError(line.text)
                yield line.text
                if line.is_last:
                    return
    except (FileNotFoundError, ConnectionRefusedError) as error:
        raise StartupError("The server is still starting, or is stopping.") from error
    except OSError as error:
        raise StartupError(f"The server does not answer: {error}.") from error
    raise StartupError("The server stopped before it had answered.")
