"""`scripts/bench workday`."""

import argparse
import contextlib
import functools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf

from bench.cpu.client import ask
from bench.cpu.command import MODEL, with_template
from bench.cpu.figures import OURS
from bench.cpu.peer import Flags
from bench.replay.materials import REWRITING_TEMPLATE, TEMPLATE
from bench.workday import sides
from bench.workday.figures import Day, workday_figures
from bench.workday.scenario import Pause, Turn, workday
from trunkline_inference.models.host import usable_cores

_TEMPLATES = {"rewriting": REWRITING_TEMPLATE, "stable": TEMPLATE}
# The most at which all five runs stay well within 14 minutes on two cores.
_SCALE = 0.2
# The filters are llama.cpp's defaults.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}
# Its prompt cache and flash attention are on by default. `n_cache_reuse` moves cached keys into the gap that
# dropped reasoning leaves. That changes the output, and a hybrid or sliding-window model cannot do it.
_PEERS: dict[str, dict[str, Flags]] = {
    "rewriting": {"exact": {}, "cache_reuse": {"n_cache_reuse": 16}},
    "stable": {"exact": {}},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="SOURCE", default=MODEL, help=f"default: {MODEL}")
    parser.add_argument("--only", nargs="+", choices=_TEMPLATES, default=_TEMPLATES, help="these templates")
    parser.add_argument("--scale", type=float, default=_SCALE, help=f"of every text; default: {_SCALE}")
    parser.add_argument(
        "--peers",
        type=json.loads,
        help='flags to try in place of the best known: {"NAME": {"n_ubatch": 128}}',
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    figures: dict[str, Any] = {"model": arguments.model, "threads": usable_cores(), "scale": arguments.scale}
    for name in arguments.only:
        peers = _PEERS[name] if arguments.peers is None else arguments.peers
        players: dict[str, sides.Side] = {OURS: sides.trunkline}
        players |= {peer: functools.partial(sides.peer, flags) for peer, flags in peers.items()}
        days = {}
        with tempfile.TemporaryDirectory() as folder:
            _make_endless(model := with_template(arguments.model, _TEMPLATES[name], Path(folder)))
            for player, side in players.items():
                started = time.monotonic()
                days[player] = _play(side, model, arguments.scale)
                print(f"{name}, {player}: played in {time.monotonic() - started:.0f} s", file=sys.stderr)
        figures[name] = {"sides": workday_figures(days), "flags": peers}
    return figures


def _make_endless(model: Path) -> None:
    """Zeroes the output weights of every token with a `<`, so that the model neither ends a turn nor calls.

    Each side then writes exactly the tokens that a turn allows. The cost of a token stays the same.
    """
    file = gguf.GGUFReader(model, "r+")
    tensors = {tensor.name: tensor for tensor in file.tensors}
    pieces = file.fields[gguf.Keys.Tokenizer.LIST].contents()
    weights = tensors.get("output.weight", tensors["token_embd.weight"]).data
    weights[[token for token, piece in enumerate(pieces) if "<" in piece]] = 0


def _play(side: sides.Side, model: Path, scale: float) -> Day:
    day = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        server = running.enter_context(side(model, Path(folder)))
        for event in workday(scale):
            if isinstance(event, Turn):
                day.append((event.cause, ask(server.port, event.request | _SAMPLING)))
            elif isinstance(event, Pause):
                server.pause(event.seconds)
            else:
                running.close()
                server = running.enter_context(side(model, Path(folder)))
    return day
