"""Starts a server that outlives the terminal."""

import subprocess
import sys
from pathlib import Path

from trunkline_cli import server_records
from trunkline_cli.serve import lifecycle, log_file
from trunkline_cli.serve.flags import ServeFlags
from trunkline_runtime.errors import StartupError


def start(flags: ServeFlags, folder: Path | None = None) -> None:
    """Shows the server's start on standard error, and returns once it is ready. It runs in `folder`."""
    port = flags.load_config().port
    server_records.check_free(port)
    log = subprocess.Popen(
        [sys.executable, "-P", "-m", log_file.__name__, server_records.log_path(port)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    assert log.stdin and log.stdout
    with log.stdin:
        # It writes here until its models are downloaded, since progress bars need the terminal.
        server = subprocess.Popen(
            [*lifecycle.TRUNKLINE, "serve", *flags.arguments(), f"--log-fd={log.stdin.fileno()}"],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[log.stdin.fileno()],
            cwd=folder,
            start_new_session=True,
        )
    with log.stdout:
        try:
            for line in log.stdout:
                print(text := line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
                if lifecycle.DETACHED_READY in text:
                    return
        except KeyboardInterrupt:
            server.terminate()
            server.wait()
            raise
    if (status := server.wait()) == 1:  # it has said why
        sys.exit(status)
    raise StartupError(f"The server ended while it was starting, with status {status}.")
