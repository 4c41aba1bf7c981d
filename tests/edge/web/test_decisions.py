"""What the user decided stands, through outages, retries and restarts."""

import asyncio
import json
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.edge.scripted_worker import ACCEPTED, MODEL, ScriptedWorker, text
from tests.edge.web.tab import file_call
from tests.edge.web.test_chat import results
from trunkline_edge import server
from trunkline_runtime.errors import ContextOverflow, Overloaded

pytestmark = pytest.mark.asyncio(loop_scope="session")

RESPONSES = "**/v1/responses"
# The records that the page of version 0.2.0 stored for one chat, by table. The tool lists are shortened.
RELEASED_CHAT = Path(__file__).with_name("chat_0_2_0.json")
STORE = """tables => new Promise((resolve) => {
    indexedDB.open("trunkline", 1).onsuccess = ({ target: { result: database } }) => {
        const transaction = database.transaction(Object.keys(tables), "readwrite");
        for (const [name, rows] of Object.entries(tables)) {
            for (const row of rows) transaction.objectStore(name).put(row);
        }
        transaction.oncomplete = () => resolve();
    };
})"""


def said(worker):
    return [item.message.parts[0].text for item in worker.conversation.items if item.HasField("message")]


async def waiting_write(tab, stack, name):
    stack.worker.say(file_call("write_file", path=stack.files / name, content="x"))
    await tab.open()
    await tab.ask("Write.")
    await expect(tab.button("Allow once")).to_be_enabled()
    return stack.files / name


async def lose_the_reply(route):
    await route.fetch()
    await route.abort()


async def test_an_approval_that_did_not_arrive_is_asked_for_again_and_a_message_voids_it(tab, stack):
    path = await waiting_write(tab, stack, "undelivered")
    await tab.page.route(RESPONSES, lambda route: route.abort(), times=1)
    await tab.button("Allow once").click()
    await tab.answered("it runs only if you allow it again")

    await tab.page.route(RESPONSES, lambda route: None, times=1)
    async with tab.page.expect_request(RESPONSES):
        await tab.button("Allow once").click()
    await tab.button("Stop").click()
    await tab.answered("Stopped.")
    await expect(tab.button("Allow once")).to_be_enabled()

    await tab.page.get_by_role("switch", name="filesystem").click()
    await tab.ask("Do not write that file.")
    await tab.answered("Hello.")
    await expect(tab.calls).to_contain_text(["Withdrawn"])
    assert "did not run" in results(stack.worker)[0]
    assert [tool["server_label"] for tool in tab.sent[-1]["tools"]] == ["missing"]
    # The request with the approval arrives after all.
    await stack.edge.respond(**tab.sent[1])
    assert not path.exists()


async def test_an_approval_that_did_not_arrive_works_when_it_is_repeated(tab, stack):
    path = await waiting_write(tab, stack, "repeated")
    await tab.page.route(RESPONSES, lambda route: route.fulfill(status=502), times=1)
    await tab.button("Allow once").click()
    await tab.answered("status 502")
    await tab.button("Allow once").click()
    await tab.answered("Hello.")
    await expect(tab.calls).to_contain_text(["Done"])
    assert path.exists()


@pytest.mark.parametrize("button", ["Retry", "Allow once"])
async def test_a_call_whose_reply_was_lost_may_have_run_and_runs_once(tab, stack, button):
    path = await waiting_write(tab, stack, f"lost, then {button}")
    stack.worker.say(text("Never seen."))
    await tab.page.route(RESPONSES, lose_the_reply, times=1)
    await tab.button("Allow once").click()
    await tab.answered("the call may have run")
    path.unlink()
    await tab.button(button).click()
    await tab.answered("Hello.")
    await expect(tab.calls).to_contain_text(["May have run"])
    [told] = results(stack.worker)
    assert "may have run" in told
    assert not path.exists()


async def test_a_lost_reply_may_hide_calls_that_are_always_allowed(tab, stack):
    stack.worker.say(file_call("write_file", path=stack.files / "hidden", content="x"))
    await tab.open(always_allow=True)
    await tab.page.route(RESPONSES, lose_the_reply, times=1)
    await tab.ask("Write.")
    await tab.answered("may have run")
    await tab.button("Retry").click()
    await tab.answered("Hello.")
    assert "may have run" in said(stack.worker)[-1]
    assert {tool["require_approval"] for tool in tab.sent[-1]["tools"]} == {"always"}


async def test_a_new_chat_waits_for_the_chosen_model(tab):
    await tab.page.add_init_script("localStorage.setItem('trunkline.model', 'local')")
    await tab.page.goto(tab.url)
    await expect(tab.page.locator("#model option")).to_have_text(["local (not served)", MODEL])
    await tab.ask("Private.")
    await expect(tab.button("Send")).to_be_disabled()
    assert not tab.sent


async def test_a_chat_keeps_its_model_until_the_user_moves_it(tab, stack):
    other = ScriptedWorker(f"unix:{stack.config.state_path}/other", stack.config.state_path, model="other")
    model = tab.page.get_by_label("Model", exact=True)

    def edge(port, *workers):
        return server.running(stack.config, "127.0.0.1", port, stack.broker, [one.address for one in workers])

    async with other.running():
        async with edge(0, stack.worker, other) as port:
            await tab.page.goto(f"http://127.0.0.1:{port}/")
            await expect(model.locator("option")).to_have_count(2)
            await model.select_option(MODEL)
            await tab.ask("Private.")
            await tab.answered("Hello.")
            await tab.link("New chat").click()
            await expect(tab.transcript).not_to_contain_text("Private.")
            await model.select_option("other")
            await tab.link("Private.").click()
            await tab.shows("Private.")
            stack.worker.say(text("Still here."))
            await tab.ask("More.")
            await tab.answered("Still here.")
            address = tab.page.url
            await tab.page.goto("about:blank")
        async with edge(port, other):
            await tab.page.goto(address)
            await expect(model.locator("option")).to_have_text([f"{MODEL} (not served)", "other"])
            await expect(tab.page.locator("#problems")).to_contain_text(f"{MODEL} is not served")
            await tab.ask("Anyone?")
            await expect(tab.button("Send")).to_be_disabled()
            assert not other.requests
            await model.select_option("other")
            other.say(text("Moved."))
            await tab.button("Send").click()
            await tab.answered("Moved.")
            await tab.page.close()
    assert [body["model"] for body in tab.sent] == [MODEL, MODEL, "other"]


async def test_a_result_that_overflows_the_context_can_be_cut_or_removed(tab, stack):
    (stack.files / "log").write_text("0123456789" * 4000)
    stack.worker.say(file_call("read_text_file", path=stack.files / "log"))
    for _ in range(3):
        stack.worker.play(ContextOverflow("It does not fit."))
    await tab.open(always_allow=True)
    await tab.ask("Read the log.")
    await tab.answered("read_text_file: 40,000 characters")
    await tab.ask("hi")
    await tab.answered("takes the place of this one")
    await tab.button("Cut it to 8,000 characters").click()
    await tab.answered("read_text_file: 8,000 characters")
    assert results(stack.worker)[0].startswith(f"{'0123456789' * 800}\n[The user cut")
    await tab.button("Remove it").click()
    await tab.answered("Hello.")

    await tab.page.reload()
    await expect(tab.calls).to_contain_text("The model no longer gets this result.")
    stack.worker.say(text("Going on."))
    await tab.ask("And now?")
    await tab.answered("Going on.")
    assert results(stack.worker) == ["[The user removed this result, because it did not fit in the context.]"]
    assert said(stack.worker) == ["Read the log.", "hi", "Hello.", "And now?"]


async def test_an_answer_stays_until_a_retry_has_replaced_it(tab, stack):
    stack.worker.say(text("First answer."))
    stack.worker.play(Overloaded("The queue is full."))
    stack.worker.play(ACCEPTED, text("Half a sec"), asyncio.Event())
    first = tab.transcript.get_by_text("First answer.")
    await tab.open()
    await tab.ask("One.")
    await tab.answered("First answer.")
    await tab.button("Retry").click()
    await tab.answered("The queue is full.")
    await expect(first).to_be_visible()
    await tab.button("Retry").click()
    await tab.shows("Half a sec")
    assert said(stack.worker) == ["One."]
    await tab.button("Stop").click()
    await tab.answered("Unfinished retry")
    await expect(first).to_be_visible()
    await tab.ask("Two.")
    await tab.answered("Hello.")
    assert said(stack.worker) == ["One.", "First answer.", "Two."]


async def test_a_chat_of_version_0_2_opens_and_its_undelivered_approval_is_withdrawn(tab, stack):
    tables = json.loads(RELEASED_CHAT.read_text())
    await tab.open()
    await tab.page.evaluate(STORE, tables)
    await tab.page.reload()
    await tab.link("What is the plan?").click()
    await expect(tab.calls).to_contain_text(["Ship on Friday.", "Needs approval"])
    await expect(tab.transcript.locator("strong", has_text="Friday")).to_be_visible()
    await tab.ask("Go on.")
    await tab.answered("Hello.")
    assert said(stack.worker) == ["What is the plan?", "We ship on **Friday**.", "Move it.", "Go on."]
    read, write = results(stack.worker)
    assert read == "Ship on Friday."
    assert "may have run" in write
    assert tab.sent[0]["input"][-2]["approve"] is False
