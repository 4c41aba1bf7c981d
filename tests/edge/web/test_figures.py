"""The Monitor, Usage and Capture views."""

import json
import re

import pytest
import pytest_asyncio
from msgspec.structs import replace
from playwright.async_api import expect

from tests.edge.client import function, running_edge
from tests.edge.scripted_worker import ACCEPTED, MODEL, call, finish, progress, text
from trunkline_protos.conversation_pb2 import Event, Progress
from trunkline_runtime.config.prices import Price

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(loop_scope="session")
async def edge(stack, monkeypatch):
    """An edge with no earlier requests, at which the model has a price."""
    monkeypatch.setenv("TRUNKLINE_API_KEY", "")
    config = replace(stack.config, prices={MODEL: Price(1000, 2000)})
    async with running_edge(config, stack.broker, [stack.worker.address]) as client:
        await client.until_health(200)
        yield client


async def show(tab, edge, view):
    await tab.page.set_viewport_size({"width": 360, "height": 700})
    await tab.page.goto(f"http://127.0.0.1:{edge.port}/#{view}")


async def assert_in_view(tab, view):
    overflows = (
        "view => [view, ...view.querySelectorAll('.table')].some(each => each.scrollWidth > each.clientWidth)"
    )
    assert not await tab.page.locator(f"#{view}").evaluate(overflows)


def card(tab, name):
    return tab.page.get_by_role("region", name=name, exact=True)


async def test_the_monitor_says_what_failed_and_which_miss_cost_time_on_a_phone(tab, stack, edge):
    ending = finish(input_tokens=400, cached_tokens=100)
    ending.finish.cache_break = "the tools"
    stack.worker.play(ACCEPTED, progress(2, input_tokens=400, output_tokens=1), ending)
    stack.worker.play(ACCEPTED, call("functions.clock"), call("nothing"), ending)
    await edge.respond(tools=[function("clock"), {"type": "web_search"}])
    refused = await edge.post(model="nope")
    await show(tab, edge, "monitor")
    await expect(card(tab, "Failures")).to_contain_text("1 failed, 1 with a warning")
    await expect(card(tab, "Failures")).to_contain_text("400 model_not_found")
    await expect(card(tab, "Cache misses")).to_contain_text("2 s for 300 uncached tokens.")
    rows = tab.page.locator("#requests .notes")
    await expect(rows.first).to_contain_text(refused.headers["x-request-id"])
    for part in (
        "functions.clock → clock",
        "Left out web_search",
        "at the tools",
        "1 retry: empty turn",
    ):
        await expect(rows.last).to_contain_text(part)
    await expect(tab.page.locator("#requests tbody")).to_contain_text(re.compile("failed.*warning.*25%"))
    totals = stack.worker.totals
    totals.drafted_tokens, totals.accepted_tokens = totals.drafted_tokens + 40, totals.accepted_tokens + 30
    await expect(tab.page.get_by_role("img", name="Draft acceptance: latest 75%")).to_be_visible()
    await assert_in_view(tab, "monitor")
    await tab.page.get_by_label("Which requests").select_option("missed")
    await expect(rows).to_have_count(1)


async def test_an_answer_has_its_own_speed_whatever_the_plots_span(tab, edge):
    await edge.respond()
    figures = (await edge.http.get("/monitor")).json()
    figures["requests"][0] |= {
        "decoded_tokens": 166,
        "decode_seconds": 2,
        "started": figures["now"],
        "seconds": 0,
    }
    await tab.page.route("**/monitor", lambda route: route.fulfill(json=figures))
    await show(tab, edge, "monitor")
    await expect(card(tab, "Speed")).to_contain_text("83 tokens/s in the last answer")
    for span in ("120", "3600"):
        await tab.page.get_by_label("Time span").select_option(span)
        await expect(tab.page.get_by_role("img", name="Tokens per second: latest 83")).to_be_visible()


async def test_usage_shows_the_cost_by_model_key_and_day(tab, stack, edge):
    stack.worker.say(text("Hi."), input_tokens=1_000_000, output_tokens=0)
    await edge.respond()
    cost = sum(row["cost"] or 0 for row in (await edge.http.get("/usage")).json()["rows"])
    await show(tab, edge, "usage")
    assert cost >= 1000
    for name in ("Cost", "By model", "By key"):
        await expect(card(tab, name)).to_contain_text(f"${cost:,.2f}")
    await expect(tab.page.get_by_role("img", name="Cost a day")).to_be_visible()
    await assert_in_view(tab, "usage")


async def test_a_capture_is_started_read_saved_and_erased(tab, stack, edge):
    await show(tab, edge, "capture")
    await tab.button("Start a capture").click()
    content = tab.page.locator("#capture")
    await expect(content).to_contain_text("0 of 20 requests")
    said = Progress(prompt="<img src=x>\x1b\u202e".encode(), reply=b"<call>")
    stack.worker.play(ACCEPTED, Event(progress=said), call("find"), finish())
    await edge.respond(tools=[function("find")], seed=2**53 + 1)
    await content.locator("summary").click()
    for part in (r"<img src=x>\u001b\u202e", "<call>", "Call of find", f'"seed": {2**53 + 1}'):
        await expect(content).to_contain_text(part)
    await assert_in_view(tab, "capture")
    async with tab.page.expect_download() as saving:
        await tab.button("Save").click()
    saved = json.loads((await (await saving.value).path()).read_text())
    assert saved == (await edge.http.get("/capture/1")).json()
    await tab.button("Erase").click()
    await expect(content).to_contain_text("No prompt of the key (owner) is being kept")
