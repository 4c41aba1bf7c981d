"""`scripts/bench cpu`."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.cpu import conversations, prose, servers
from bench.cpu.client import Answer, ask
from bench.cpu.figures import DEFAULT, OURS, Answers, prefill_figures, prose_figures, tool_figures
from bench.cpu.peer import Flags
from bench.replay.materials import TEMPLATE
from trunkline_inference.models.host import usable_cores
from trunkline_runtime.errors import StartupError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOOL_SETS = {"tuning": conversations.TUNING, "held_out": conversations.HELD_OUT}
_PARTS = [*_TOOL_SETS, *prose.CONTEXTS]


def _ngrams(kind: str, match: int, draft: int) -> Flags:
    sizes = {f"speculative.{kind}.size_n": match, f"speculative.{kind}.size_m": draft}
    return {"speculative.types": [kind], **sizes}


# The quickest of a search over the n-gram drafters, their sizes, flash attention and batch sizes.
_BEST_FOR_TOOLS = {
    "simple_3": _ngrams("ngram_simple", 3, 7),
    "simple_4": _ngrams("ngram_simple", 4, 7),
    "map_k": _ngrams("ngram_map_k", 4, 7),
}
_BEST_FOR_PROSE: dict[str, Flags] = {"no_flash": {"flash_attn_type": 0}}
# Under `required` the peer lets prose come first, and a small model then never gets to its call. So its
# reply is begun for it, and it reads these few tokens as prompt where Trunkline has to write them.
_OPENER = {"type": "message", "role": "assistant", "content": "<tool_call>"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="SOURCE", default=MODEL, help=f"default: {MODEL}")
    parser.add_argument("--template", type=Path, default=TEMPLATE, help="default: Qwen2.5's, in ../shared")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="run only these parts")
    parser.add_argument(
        "--requests",
        metavar="N",
        type=int,
        choices=range(1, len(prose.QUESTIONS) + 1),
        default=4,
        help="for prose, at each temperature; default: 4",
    )
    parser.add_argument(
        "--peers",
        type=json.loads,
        help='flags to try in place of the best known: {"NAME": {"n_ubatch": 128}}',
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    figures: dict[str, Any] = {"model": arguments.model, "threads": usable_cores()}
    with tempfile.TemporaryDirectory() as folder:
        gguf = with_template(arguments.model, arguments.template, Path(folder))
        for part in arguments.only:
            best = _BEST_FOR_TOOLS if part in _TOOL_SETS else _BEST_FOR_PROSE
            peers: dict[str, Flags] = {DEFAULT: {}, **(best if arguments.peers is None else arguments.peers)}
            with _cold_sides(gguf, peers) as ports:
                if part in _TOOL_SETS:
                    figures[part] = _time_tools(part, ports)
                else:
                    figures[part] = _time_prose(part, ports, arguments.requests)
            figures[part]["flags"] = peers
    return figures


def with_template(source: str, template: Path, folder: Path) -> Path:
    """A copy of the model's GGUF, with a template from which both sides can parse calls."""
    original, copy = servers.fetch_gguf(source), folder / "model.gguf"
    command = ["-m", "gguf.scripts.gguf_new_metadata", "--force", "--chat-template-file", str(template)]
    result = subprocess.run([sys.executable, *command, original, copy], capture_output=True, text=True)
    if result.returncode:
        raise StartupError(f"Cannot copy {original} with {template}: {result.stderr.splitlines()[-1]}")
    return copy


@contextlib.contextmanager
def _cold_sides(gguf: Path, peers: Mapping[str, Flags]) -> Iterator[dict[str, int]]:
    """Starts every server afresh, and yields their ports. An idle server takes no processor time."""
    with contextlib.ExitStack() as running:
        ports = {OURS: running.enter_context(servers.trunkline(gguf))[0]}
        for name, flags in peers.items():
            ports[name] = running.enter_context(servers.peer(gguf, flags))[0]
        yield ports


def _time_tools(part: str, ports: Mapping[str, int]) -> dict[str, Any]:
    requests = [request for steps in _TOOL_SETS[part] for request in conversations.requests(steps)]
    return tool_figures(_interleaved(requests, ports))


def _time_prose(part: str, ports: Mapping[str, int], num_requests: int) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for name, temperature in prose.TEMPERATURES.items():
        answers = _interleaved(prose.requests(prose.CONTEXTS[part], temperature, num_requests), ports)
        figures.setdefault("prefill", prefill_figures(answers))
        figures[name] = prose_figures(answers)
    return figures


def _interleaved(requests: Sequence[dict[str, Any]], ports: Mapping[str, int]) -> Answers:
    """Each request goes to every side in turn, and the sides take turns to be first."""
    names = list(ports)
    answers: dict[str, list[Answer]] = {name: [] for name in names}
    for number, request in enumerate(requests):
        begun = request | {"input": [*request["input"], _OPENER]} if "tools" in request else request
        first = number % len(names)
        for name in names[first:] + names[:first]:
            answers[name].append(ask(ports[name], request if name == OURS else begun))
    return answers
