"""Reads Prometheus's text format."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from tests.edge.client import DEADLINE


class Figures:
    def __init__(self, text):
        self.text = text
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def total(self, name, **labels):
        found = [
            each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()
        ]
        assert found, f"there is no {name} with {labels}"
        return sum(found)

    def series(self):
        return {(sample.name, frozenset(sample.labels.items())) for sample in self.samples}


async def scraped(edge):
    answer = await edge.http.get("/metrics")
    assert answer.status_code == 200, answer.text
    return Figures(answer.text)


async def rows(edge, headers=None):
    """The monitor's rows, newest first."""
    return (await edge.http.get("/monitor", headers=headers)).json()["requests"]


async def newest_row(edge, headers=None):
    return (await rows(edge, headers))[0]


async def usage_rows(edge, headers=None, num_requests=1):
    """Waits until so many requests are counted, since the edge notices late that a client has left."""
    async with asyncio.timeout(DEADLINE):
        while True:
            found = (await edge.http.get("/usage", headers=headers)).json()["rows"]
            if sum(row["requests"] for row in found) >= num_requests:
                return found
            await asyncio.sleep(0.01)
