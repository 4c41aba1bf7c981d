"""`python -m trunkline_cli.supervised SOCKET_FOLDER ARGS` runs `trunkline ARGS` until the supervisor is gone.

Standard input is a pipe that only the supervisor holds open, so its end arrives even after `kill -9`.
The service leads its own process group, so whatever it started ends with it.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from trunkline_cli.main import app
from trunkline_cli.serve.config_link import Supervisor
from trunkline_cli.serve.lifecycle import (
    CONFIG_VARIABLE,
    REASON_VARIABLE,
    STOP_SECONDS,
    WORKER_STOP_SECONDS,
    remove_socket_folder,
)
from trunkline_runtime.errors import TrunklineError


def _stop_with_supervisor(socket_folder: Path, seconds: float) -> None:
    os.read(sys.stdin.fileno(), 1)
    remove_socket_folder(socket_folder)
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(seconds)
    os.killpg(os.getpid(), signal.SIGKILL)


def _main(socket_folder: Path, args: list[str]) -> None:
    seconds = WORKER_STOP_SECONDS if args[0] == "inference" else STOP_SECONDS
    threading.Thread(target=_stop_with_supervisor, args=(socket_folder, seconds), daemon=True).start()
    reason = int(os.environ.pop(REASON_VARIABLE))
    try:
        app(args, prog_name="trunkline", obj=Supervisor(int(os.environ.pop(CONFIG_VARIABLE))))
    except TrunklineError as error:
        os.write(reason, str(error).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:])
