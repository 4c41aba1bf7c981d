"""What the supervisor and its services agree on: how a service reports a failure, and how it stops."""

import contextlib
import sys
from pathlib import Path

# -P keeps the working directory, which may be anyone's project, off the import path.
TRUNKLINE = (sys.executable, "-P", "-m", "trunkline_cli")
# scripts/run gives its own path here, since `trunkline` is not on its users' PATH.
COMMAND_VARIABLE = "TRUNKLINE_COMMAND"
# The user's systemd unit gives its name here.
UNIT_VARIABLE = "TRUNKLINE_UNIT"
# A detached server says this last, once it is ready.
DETACHED_READY = "It runs in the background."
# This variable holds the file descriptor from which a service reads its configuration.
CONFIG_VARIABLE = "TRUNKLINE_CONFIG_FD"
# This variable holds the file descriptor to which a service writes why it cannot start.
REASON_VARIABLE = "TRUNKLINE_REASON_FD"
STOP_SECONDS = 6
# A worker writes its conversations to the disk cache as it stops.
WORKER_STOP_SECONDS = 60


def remove_socket_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # after `kill -9`, every service tries this at once
        for file in (*folder.glob("*.sock"), *folder.glob("*.progress")):
            file.unlink(missing_ok=True)
        folder.rmdir()
