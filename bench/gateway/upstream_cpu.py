"""The CPU time that a gateway spends in front of an upstream, summed over all of its processes.

All sides stand before one mock upstream and get the same Responses requests. Trunkline and LiteLLM send them
on in each kind's API, and SMG as Responses. A request's cost is the mean over answers of 4 tokens, each to a
history that ends in a new turn; the sides take turns, and the figure is the median over the rounds. A token's
cost is that of long answers less that of short ones: one stream at 200 tokens a second, or many at 50.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bench.gateway import measures
from bench.gateway.gateways import Gateway, MockUpstream
from bench.gateway.requests import FEW_TOKENS, Requests

ONE_STREAM_STEP_SECONDS = 0.005
MANY_STREAMS_STEP_SECONDS = 0.02
# What each kind is compared with. LiteLLM's own Copilot provider would sign in at GitHub.
LITELLM_KINDS = {"chat": "chat", "responses": "responses", "messages": "messages", "copilot": "messages"}
_WARM_UPS = 3

Figures = dict[str, Any]


@dataclass(frozen=True)
class UpstreamCpu:
    """`times_less_than_PEER` has the peer's figure over that of Trunkline on the same wire."""

    upstream: MockUpstream
    sides: Mapping[str, Gateway]

    def per_request(self, num_bytes: int, num_requests: int, num_rounds: int) -> Figures:
        self.upstream.set_pace(0)
        requests = Requests()
        base = requests.conversation(num_bytes)
        rounds: dict[str, list[float]] = {name: [] for name in self.sides}
        for size in (_WARM_UPS, *[num_requests] * num_rounds):
            turns = [base | {"input": base["input"] + requests.turn()} for _ in range(size)]
            for name, gateway in self.sides.items():
                before = sum(measures.idle_cpu_seconds(gateway).values())
                for request in turns:
                    measures.prose(gateway, request, FEW_TOKENS)
                rounds[name].append((sum(measures.idle_cpu_seconds(gateway).values()) - before) / size)
        return _compared(
            {name: round(1000 * statistics.median(each[1:]), 2) for name, each in rounds.items()}
        )

    def per_token(self, num_streams: int, num_tokens: int) -> Figures:
        self.upstream.set_pace(ONE_STREAM_STEP_SECONDS if num_streams == 1 else MANY_STREAMS_STEP_SECONDS)
        figures, merged = {}, {}
        for name, gateway in self.sides.items():
            by_process = measures.cpu_per_token(gateway, num_streams, num_tokens)
            merged[name] = by_process.pop("tokens_per_delta")
            figures[name] = round(sum(by_process.values()), 1)
        return _compared(figures) | {"tokens_per_delta": merged}


def _compared(figures: Figures) -> Figures:
    def ratios(peers: Mapping[str, str]) -> Figures:
        return {
            kind: round(figures[peer] / ours, 1)
            for kind, peer in peers.items()
            if peer in figures and (ours := figures[f"trunkline_{kind}"]) > 0
        }

    return figures | {
        "times_less_than_litellm": ratios({kind: f"litellm_{its}" for kind, its in LITELLM_KINDS.items()}),
        "times_less_than_smg": ratios({"responses": "smg"}),
    }
