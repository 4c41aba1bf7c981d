"""The sets that ask for calls in one turn: `plain`, and `namespaced` as Codex sends them."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from bench.accuracy.cases import Case, flattened, namespaced_request, plain_request
from bench.accuracy.replies import Reply, ask_chat, ask_responses, parsed_offline
from bench.accuracy.scoring import Outcome, judge
from bench.cpu import servers
from bench.servers import trunkline_serve

PLAIN, NAMESPACED = SETS = ("plain", "namespaced")
OURS, PEER = SIDES = ("trunkline", "peer")

_CONTEXT = 8192
# Reasoning would take SmolLM3 minutes for each case.
_PEER_FIELDS = {"chat_template_kwargs": {"enable_thinking": False}, "verbose": True}
_CONFIG = """
state_dir = "state"
disk_cache_gb = 0
[models.bench]
source = {source}
context = {context}
template_variables = {{ enable_thinking = false }}
"""


def measure(name: str, cases: Sequence[Case], gguf: Path, sides: Sequence[str], kept: Path) -> dict[str, Any]:
    """Asks `sides` for the replies that the folder lacks, then judges every side that has them all."""
    for side in sides:
        _fill(kept / name / side, name, side, cases, gguf)
    replies = {
        side: [
            msgspec.json.decode(_file(kept / name / side, case).read_bytes(), type=Reply) for case in cases
        ]
        for side in SIDES
        if not _unanswered(kept / name / side, cases)
    }
    if PEER in replies:
        replies["peer_parsed_offline"] = [parsed_offline(reply) for reply in replies[PEER]]
    judged = cases if name == PLAIN else [flattened(case) for case in cases]
    outcomes = {side: list(map(judge, judged, answers)) for side, answers in replies.items()}
    return _figures(cases, outcomes)


def _figures(cases: Sequence[Case], outcomes: Mapping[str, Sequence[Outcome]]) -> dict[str, Any]:
    figures: dict[str, Any] = {"cases": len(cases)}
    for side, column in outcomes.items():
        counts = Counter(column)
        figures[side] = {outcome.value: counts[outcome] for outcome in Outcome}
        if side != OURS and OURS in outcomes:
            rows = list(zip(cases, column, outcomes[OURS], strict=True))
            figures[side]["right_only_here"] = [c.id for c, x, y in rows if x is Outcome.RIGHT and y is not x]
            figures[side]["right_only_on_ours"] = [
                c.id for c, x, y in rows if y is Outcome.RIGHT and x is not y
            ]
    return figures


def _file(folder: Path, case: Case) -> Path:
    return folder / f"{case.id}.json"


def _unanswered(folder: Path, cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if not _file(folder, case).exists()]


def _fill(folder: Path, name: str, side: str, cases: Sequence[Case], gguf: Path) -> None:
    if not (missing := _unanswered(folder, cases)):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with serving(side, gguf, _CONTEXT) as port:
        for number, case in enumerate(missing, start=1):
            draft = _file(folder, case).with_suffix(".partial")
            draft.write_bytes(msgspec.json.encode(_ask(name, side, port, case)))
            draft.replace(_file(folder, case))
            print(f"{name}, {side}: {number} of {len(missing)}", file=sys.stderr)


def _ask(name: str, side: str, port: int, case: Case) -> Reply:
    if side == PEER:
        return ask_chat(
            port, (plain_request(case) if name == PLAIN else flattened(case).request) | _PEER_FIELDS
        )
    return (
        ask_chat(port, plain_request(case))
        if name == PLAIN
        else ask_responses(port, namespaced_request(case))
    )


@contextlib.contextmanager
def serving(side: str, gguf: Path, context: int) -> Iterator[int]:
    if side == PEER:
        with servers.peer(gguf, {"n_ctx": context, "n_parallel": 1}) as (port, _):
            yield port
    else:
        with trunkline_serve(_CONFIG.format(source=json.dumps(str(gguf)), context=context)) as (port, _):
            yield port
