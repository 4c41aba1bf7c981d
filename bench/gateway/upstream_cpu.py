"""The CPU time that a gateway spends in front of an upstream, summed over all of its processes.

All sides stand before one mock upstream and get the same Responses requests. `trunkline_chat` and LiteLLM
translate them for Chat Completions; `trunkline_responses` and SMG, which cannot, send them on as Responses.
A request's cost is the mean over answers of 4 tokens, each to a history that ends in a new turn. A token's
cost is that of long answers less that of short ones: one stream at 200 tokens a second, or many at 50.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bench.gateway import measures
from bench.gateway.gateways import Gateway, MockUpstream
from bench.gateway.requests import Requests

ONE_STREAM_STEP_SECONDS = 0.005
MANY_STREAMS_STEP_SECONDS = 0.02
_PEERS = {"litellm": "trunkline_chat", "smg": "trunkline_responses"}
_WARM_UPS = 3

Figures = dict[str, Any]


@dataclass(frozen=True)
class UpstreamCpu:
    """`times_less_than_PEER` is the peer's figure over that of Trunkline on the same wire."""

    upstream: MockUpstream
    sides: Mapping[str, Gateway]

    def per_request(self, num_bytes: int, num_requests: int) -> Figures:
        self.upstream.set_pace(0)
        requests = Requests()
        base = requests.conversation(num_bytes)
        turns = [base | {"input": base["input"] + requests.turn()} for _ in range(_WARM_UPS + num_requests)]
        figures = {}
        for name, gateway in self.sides.items():
            for number, request in enumerate(turns):
                if number == _WARM_UPS:
                    before = sum(measures.idle_cpu_seconds(gateway).values())
                measures.prose(gateway, request, measures.FEW_TOKENS)
            seconds = sum(measures.idle_cpu_seconds(gateway).values()) - before
            figures[name] = round(1000 * seconds / num_requests, 2)
        return _compared(figures)

    def per_token(self, num_streams: int, num_tokens: int) -> Figures:
        self.upstream.set_pace(ONE_STREAM_STEP_SECONDS if num_streams == 1 else MANY_STREAMS_STEP_SECONDS)
        figures, merged = {}, {}
        for name, gateway in self.sides.items():
            by_process = measures.cpu_per_token(gateway, num_streams, num_tokens)
            merged[name] = by_process.pop("tokens_per_delta")
            figures[name] = round(sum(by_process.values()), 1)
        return _compared(figures) | {"tokens_per_delta": merged}


def _compared(figures: Figures) -> Figures:
    return figures | {
        f"times_less_than_{peer}": round(figures[peer] / figures[ours], 1)
        for peer, ours in _PEERS.items()
        if peer in figures and figures[ours] > 0
    }
