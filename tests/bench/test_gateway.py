"""The gateway benchmark, at a tiny scale and without its peer. No timing is asserted."""

import json
from typing import get_args, get_type_hints

import pytest

from bench.gateway import histories
from bench.gateway.command import Benchmark, Scale, api_cpu, upstream_cpu
from bench.gateway.gateways import ModelFiles
from bench.gateway.requests import Requests
from tests.support.real_model import real_model_folder
from tests.support.scripted_model import template_source
from trunkline_runtime.config import UpstreamConfig

TINY = Scale(
    request_kilobytes=(60,),
    samples=1,
    streams=3,
    tokens_per_stream=10,
    turns=10,
    upstream_requests=2,
    upstream_rounds=1,
    tokens_of_one_stream=20,
    stored_responses=50,
    api_kilobytes=(40,),
    api_rounds=1,
    api_requests=1,
    api_tokens=5,
)


@pytest.fixture
def benchmark(tmp_path):
    (template := tmp_path / "template.jinja").write_text(template_source("json_calls"))
    return Benchmark(ModelFiles(real_model_folder(), template), TINY, has_peer=False)


def test_a_request_has_the_size_asked_for_and_no_two_turns_are_alike():
    request = Requests().conversation(400_000)
    assert 397_000 < len(json.dumps(request)) <= 400_000
    outputs = [item["output"] for item in request["input"] if "output" in item]
    assert len(set(outputs)) == len(outputs) > 100


def test_the_first_token_is_timed_with_all_but_the_last_turn_cached(benchmark):
    row = benchmark.first_token()["60 KB"]
    assert row["input_tokens"] > 10_000
    assert 200 < row["input_tokens"] - row["cached_tokens"] < 2_000


def test_each_way_of_sending_a_history_continues_the_whole_of_it(benchmark, monkeypatch):
    monkeypatch.setattr(histories, "SHAPES", {"small items": 100})
    figures = benchmark.history()["60 KB, small items"]
    assert figures.keys() == {"whole", "websocket", "stored"}
    assert all(10_000 < row["cached_tokens"] < row["input_tokens"] for row in figures.values())


def test_cpu_time_is_read_from_each_process(benchmark):
    assert {"edge_us", "toolbroker_us", "worker_us"} < benchmark.cpu_per_token()["trunkline"].keys()


def test_cpu_time_before_an_upstream_counts_every_process_for_each_kind():
    figures = upstream_cpu(TINY, has_peer=False)
    assert figures["trunkline_processes"] >= 3
    kinds = get_args(get_type_hints(UpstreamConfig)["kind"])
    assert all(figures["ms_per_400_KB_request"][f"trunkline_{kind}"] > 0 for kind in kinds)
    assert figures["us_per_token_3_streams"]["tokens_per_delta"]["trunkline_chat"] >= 1


def test_each_api_and_the_store_are_measured_against_plain_responses():
    figures = api_cpu(TINY, ["api_request", "api_token"])
    assert figures["stored_responses"] == 50
    for row in (*figures["api_request"].values(), figures["api_token"]):
        assert {"chat", "messages", "websocket", "stored", "continued"} < row.keys()
    row = figures["api_request"]["40 KB"]
    assert row["chat"]["ratio"] == pytest.approx(row["chat"]["ms"] / row["responses"]["ms"], abs=0.02)


def test_memory_is_read_after_each_tenth_of_the_turns(benchmark):
    figures = benchmark.memory()
    totals = [
        sum(row)
        for row in zip(*(figures[f"{name}_mb"] for name in ("edge", "toolbroker", "worker")), strict=True)
    ]
    assert len(totals) == 10
    assert figures["second_half_growth_mb"] == totals[9] - totals[4]
