"""`scripts/bench gateway`."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.gateway import gateways, histories, measures
from bench.gateway.api_cpu import ApiCpu, fill_store
from bench.gateway.gateways import Gateway, ModelFiles
from bench.gateway.requests import MODEL_OF_KIND
from bench.gateway.upstream_cpu import LITELLM_KINDS, UpstreamCpu
from bench.replay.materials import TEMPLATE, TOKENIZER, tokenizer_folder
from trunkline_runtime.files import read_text

PARTS = (
    "upstream_cpu",
    "api_request",
    "api_token",
    "first_token",
    "history",
    "cpu_per_token",
    "large_request",
    "memory",
)
STEP_SECONDS = 0.02
_CONTEXT = 262_144


@dataclass(frozen=True)
class Scale:
    request_kilobytes: tuple[int, ...] = (40, 400, 4000)
    samples: int = 15
    streams: int = 64
    tokens_per_stream: int = 250
    large_request_bytes: int = 60_000_000
    turns: int = 1000
    upstream_requests: int = 10
    upstream_rounds: int = 7
    tokens_of_one_stream: int = 800
    stored_responses: int = 100_000
    api_kilobytes: tuple[int, ...] = (40, 400)
    api_rounds: int = 7
    api_requests: int = 10
    api_tokens: int = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; may be repeated")
    parser.add_argument("--turns", type=int, default=Scale.turns, help="for the memory part")
    parser.add_argument("--no-peers", action="store_true", help="measure Trunkline alone")
    parser.add_argument("--template", type=Path, default=TEMPLATE, help="default: Qwen2.5's, in ../shared")
    parser.add_argument("--tokenizer", type=Path, help=f"a model's folder; default: {TOKENIZER}")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    scale, has_peer, parts = Scale(turns=arguments.turns), not arguments.no_peers, arguments.only or PARTS
    figures = {"upstream_cpu": upstream_cpu(scale, has_peer)} if "upstream_cpu" in parts else {}
    if api_parts := [part for part in parts if part.startswith("api_")]:
        figures |= api_cpu(scale, api_parts)
    if local_parts := [part for part in parts if part not in figures]:
        read_text(arguments.template)
        files = ModelFiles(arguments.tokenizer or tokenizer_folder(), arguments.template)
        figures |= {part: getattr(Benchmark(files, scale, has_peer), part)() for part in local_parts}
    return figures


def upstream_cpu(scale: Scale, has_peer: bool) -> dict[str, Any]:
    """Needs no tokenizer or template. upstream_cpu.py gives the method."""
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(gateways.mock_upstream())
        ours = stack.enter_context(gateways.trunkline_before(upstream))
        sides = {f"trunkline_{kind}": replace(ours, model=model) for kind, model in MODEL_OF_KIND.items()}
        if has_peer:
            peer = stack.enter_context(gateways.litellm(upstream))
            sides |= {
                f"litellm_{kind}": replace(peer, model=MODEL_OF_KIND[kind]) for kind in LITELLM_KINDS.values()
            }
            sides["smg"] = stack.enter_context(gateways.smg(upstream))
        cpu = UpstreamCpu(upstream, sides)
        return {
            "trunkline_processes": len(ours.processes),
            "ms_per_40_KB_request": cpu.per_request(40_000, scale.upstream_requests, scale.upstream_rounds),
            "ms_per_400_KB_request": cpu.per_request(400_000, scale.upstream_requests, scale.upstream_rounds),
            "us_per_token_1_stream": cpu.per_token(1, scale.tokens_of_one_stream),
            f"us_per_token_{scale.streams}_streams": cpu.per_token(scale.streams, scale.tokens_per_stream),
        }


def api_cpu(scale: Scale, parts: Sequence[str]) -> dict[str, Any]:
    """Needs no tokenizer, template or peer. api_cpu.py gives the method."""
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="bench") as folder, gateways.mock_upstream() as upstream:
        figures["stored_responses"] = fill_store(Path(folder), scale.stored_responses)
        with gateways.trunkline_before(upstream, Path(folder)) as gateway:
            cpu = ApiCpu(upstream, gateway)
            if "api_request" in parts:
                figures["api_request"] = {
                    f"{size} KB": cpu.per_request(1000 * size, scale.api_requests, scale.api_rounds)
                    for size in scale.api_kilobytes
                }
            if "api_token" in parts:
                figures["api_token"] = cpu.per_token(
                    scale.streams, scale.api_tokens, -(-scale.api_rounds // 3)
                )
    return figures


@dataclass(frozen=True)
class Benchmark:
    """The parts with a worker. Each starts its own processes. A ratio is our figure over LiteLLM's."""

    files: ModelFiles
    scale: Scale
    has_peer: bool

    @contextlib.contextmanager
    def _both(self, context: int, step_seconds: float) -> Iterator[dict[str, Gateway]]:
        with contextlib.ExitStack() as stack:
            both = {"trunkline": stack.enter_context(gateways.trunkline(self.files, context, step_seconds))}
            if self.has_peer:
                upstream = stack.enter_context(gateways.mock_upstream())
                upstream.set_pace(step_seconds)
                both["litellm"] = stack.enter_context(gateways.litellm(upstream))
            yield both

    def first_token(self) -> dict[str, Any]:
        figures = {}
        with self._both(max(_CONTEXT, 500 * max(self.scale.request_kilobytes)), 0) as both:
            for size in self.scale.request_kilobytes:
                row = figures[f"{size} KB"] = measures.first_token(both, 1000 * size, self.scale.samples)
                if self.has_peer:
                    row["ratio"] = round(row["trunkline_ms"] / row["litellm_ms"], 3)
        return figures

    def history(self) -> dict[str, Any]:
        sizes = self.scale.request_kilobytes
        with gateways.trunkline(self.files, max(_CONTEXT, 500 * max(sizes))) as gateway:
            return {
                f"{size} KB, {shape}": histories.turn_cost(gateway, 1000 * size, length, self.scale.samples)
                for size in sizes
                for shape, length in histories.SHAPES.items()
            }

    def cpu_per_token(self) -> dict[str, Any]:
        with self._both(_CONTEXT, STEP_SECONDS) as both:
            figures: dict[str, Any] = {
                name: measures.cpu_per_token(gateway, self.scale.streams, self.scale.tokens_per_stream)
                for name, gateway in both.items()
            }
        if self.has_peer:
            figures["ratio"] = round(figures["trunkline"]["edge_us"] / figures["litellm"]["edge_us"], 3)
        return figures

    def large_request(self) -> dict[str, Any]:
        with gateways.trunkline(self.files, _CONTEXT, STEP_SECONDS) as gateway:
            return measures.longest_pause(
                gateway, self.scale.large_request_bytes, self.scale.tokens_per_stream
            )

    def memory(self) -> dict[str, Any]:
        with gateways.trunkline(self.files, _CONTEXT) as gateway:
            return measures.resident_memory(gateway, self.scale.turns)
