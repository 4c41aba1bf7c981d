"""Offers to start a server when a launcher finds none."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from trunkline_cli import server_records
from trunkline_cli.edge_client import NoEdge
from trunkline_cli.serve import detach
from trunkline_cli.serve.flags import ServeFlags
from trunkline_runtime.config import load_config


def with_server(url: str | None, launch: Callable[[str], object]) -> None:
    """Launches an agent against --url, or else against the configuration's server, which it may start."""
    if url is not None:
        launch(url)
        return
    config = load_config(None)
    try:
        launch(config.url)
    except NoEdge:
        question = f"No server runs at {config.url}. Start one in the background?"
        # A second server would load the model a second time. The error says where the first is.
        if server_records.running(server_records.Choice()) or not (_can_ask() and _agrees(question)):
            raise
        # It serves every project, so its MCP servers must not run in this one's folder.
        detach.start(ServeFlags(), Path.home())
        launch(config.url)


def _agrees(question: str) -> bool:
    print(f"{question} [Y/n] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().lower() in ("\n", "y\n", "yes\n")


def _can_ask() -> bool:
    """Whether a person can see a question and answer it. A background job that reads would be suspended."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
