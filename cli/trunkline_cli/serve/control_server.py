"""The end of the control socket that is in `trunkline serve`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path

import msgspec

from trunkline_cli.printing import Say
from trunkline_cli.serve.control import Line
from trunkline_runtime.errors import TrunklineError
from trunkline_runtime.tasks import in_background

# Takes a function that shows progress, and returns the answer's last lines.
Handler = Callable[[Say], Awaitable[list[str]]]

logger = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def listening(path: Path, handlers: Mapping[str, Handler]) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if handler := handlers.get((await reader.readline()).decode(errors="replace").strip()):
                async with in_background(_run(handler, writer)):
                    await reader.read()  # Ctrl-C in the command cancels the work

    with contextlib.closing(await asyncio.start_unix_server(answer, path)):
        path.chmod(0o600)
        yield


async def _run(handler: Handler, writer: asyncio.StreamWriter) -> None:
    def send(line: Line) -> None:
        writer.write(msgspec.json.encode(line) + b"\n")

    try:
        send(Line("\n".join(await handler(lambda text: send(Line(text)))), is_last=True))
    except TrunklineError as error:
        send(Line(str(error), is_error=True))
    except Exception as error:
        logger.exception("A command could not be answered.")
        send(Line(f"The server's log has the cause: {type(error).__name__}.", is_error=True))
