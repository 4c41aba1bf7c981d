"""`python -m trunkline_cli.supervised SOCKET_FOLDER ARGS` runs `trunkline ARGS` until the supervisor is gone.

Standard input is a pipe that only the supervisor holds open, so its end arrives even after `kill -9`.
The service leads its own process group, so whatever it started ends with it.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

from trunkline_cli.main import main

# Tells the supervisor that the service has already said why it could not start.
EXPLAINED_FAILURE = os.EX_CONFIG
STOP_SECONDS = 6


def remove_socket_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # after `kill -9`, every service tries this at once
        for socket in folder.glob("*.sock"):
            socket.unlink(missing_ok=True)
        folder.rmdir()


def _stop_with_supervisor(socket_folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    remove_socket_folder(socket_folder)
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_supervisor, args=(Path(sys.argv[1]),), daemon=True).start()
    main(sys.argv[2:], EXPLAINED_FAILURE)
