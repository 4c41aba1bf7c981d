"""Starts Trunkline and llama.cpp's server as a user would. Each yields its port and its process."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import psutil
from huggingface_hub import cached_assets_path

from bench.cpu.peer import Flags
from bench.ports import free_port
from bench.servers import module, running, trunkline_serve
from trunkline_inference.models import plans
from trunkline_inference.models.hardware import detect_hardware
from trunkline_inference.models.host import usable_cores
from trunkline_inference.models.sources import parse_source


def fetch_gguf(source: str) -> Path:
    plan = plans.make_plan(parse_source(source), detect_hardware())
    return plans.fetch(plan, cached_assets_path("trunkline", "bench"))


@contextlib.contextmanager
def trunkline(gguf: Path) -> Iterator[tuple[int, psutil.Process]]:
    # With a disk cache, one part of the benchmark would start with the prompts of the part before.
    # Idle prefill would take the cores while another side is being timed.
    settings = 'state_dir = "state"\ndisk_cache_gb = 0\nidle_prefill = false\n'
    with trunkline_serve(f"{settings}[models.bench]\nsource = {json.dumps(str(gguf))}\n") as (port, started):
        yield port, started.processes["serve"]


@contextlib.contextmanager
def peer(gguf: Path, flags: Flags) -> Iterator[tuple[int, psutil.Process]]:
    port = free_port()
    command = module("bench.cpu.peer", gguf, port, usable_cores(), json.dumps(flags))
    with running({"peer": command}, port) as started:
        yield port, started.processes["peer"]
