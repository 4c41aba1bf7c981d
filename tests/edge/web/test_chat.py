import asyncio
import json
import os

import pytest
from playwright.async_api import expect

from tests.edge.client import DEADLINE
from tests.edge.scripted_worker import ACCEPTED, call, reasoning, text
from tests.edge.web.tab import file_call
from trunkline_runtime.errors import ContextOverflow, Overloaded

pytestmark = pytest.mark.asyncio(loop_scope="session")


def results(worker):
    items = worker.conversation.items
    return [item.result.parts[0].text for item in items if item.HasField("result")]


async def test_a_question_leads_through_an_approval_to_the_real_servers_result(tab, stack):
    (stack.files / "plan.txt").write_text("Ship on Friday.")
    stack.worker.say(reasoning("Read the plan."), file_call("read_text_file", path=stack.files / "plan.txt"))
    stack.worker.say(text("It says **Fri"), text("day**.\n```python\nship()\n```"))
    await tab.open()
    await tab.ask("When do we ship?")
    await tab.shows("filesystem: 14 tools")
    await expect(tab.transcript.get_by_role("alert")).to_contain_text("no-such-program")
    await expect(tab.page.get_by_text("Read the plan.")).to_be_hidden()
    await tab.page.get_by_text("Thought").click()
    await expect(tab.page.get_by_text("Read the plan.")).to_be_visible()

    await tab.page.get_by_role("switch", name="missing").click()
    await tab.button("Allow once").click()
    await tab.answered("It says Friday.")
    await expect(tab.calls).to_have_count(1)
    for part in ("filesystem / read_text_file", "Done", "plan.txt", "Ship on Friday."):
        await expect(tab.calls).to_contain_text(part)
    assert results(stack.worker) == ["Ship on Friday."]
    first, second = tab.sent
    assert [tool["server_label"] for tool in first["tools"]] == ["filesystem", "missing"]
    assert second["tools"] == [{"type": "mcp", "server_label": "filesystem", "require_approval": "always"}]
    await tab.button("Copy code").click()
    assert await tab.page.evaluate("navigator.clipboard.readText()") == "ship()"


async def test_only_what_was_allowed_runs(tab, stack):
    paths = [stack.files / name for name in ("allowed", "denied", "ignored", "always", "unasked")]
    writes = [file_call("write_file", path=path, content="x") for path in paths]
    for steps in (writes[:2], writes[2:3], writes[3:4], writes[4:], [text("All done.")]):
        stack.worker.say(*steps)
    await tab.open()
    await tab.ask("Write.")
    await tab.calls.filter(has_text="allowed").get_by_role("button", name="Allow once").click()
    await expect(tab.button("Deny")).to_have_count(1)
    assert len(tab.sent) == 1
    await tab.button("Deny").click()
    await expect(tab.calls.filter(has_text="ignored")).to_contain_text("Needs approval")
    await tab.ask("Never mind.")
    await expect(tab.calls.filter(has_text="ignored")).to_contain_text("Denied")
    await tab.button("Always allow filesystem").click()
    await tab.answered("All done.")
    assert [path.name for path in paths if path.exists()] == ["allowed", "always", "unasked"]


async def test_a_call_shows_text_as_text_and_an_edit_as_a_diff_and_hides_nothing(tab, stack):
    stack.worker.say(
        file_call("write_file", path="a\u202e.py", content='if a:\n    b("\\n")\n'),
        file_call("edit_file", path="a.py", edits=[{"oldText": "a\nb\nc", "newText": "a\nB\nc"}]),
        file_call("move_file", source="a", destination="b"),
    )
    await tab.open()
    await tab.ask("Change it.")
    await expect(tab.button("Deny")).to_have_count(3)
    write, edit, move = await tab.calls.all()
    assert await write.locator("dd").all_text_contents() == ["a\\u{202e}.py", 'if a:\n    b("\\n")\n']
    assert await edit.locator(".diff pre > *").all_text_contents() == ["  a", "- b", "+ B", "  c"]
    await expect(edit.locator(".choices")).to_contain_text("Run filesystem / edit_file?")
    # The configuration has this tool ask every time.
    await expect(move.locator(".choices button")).to_have_text(["Allow once", "Deny"])
    await write.get_by_role("button", name="Always allow").click()
    await expect(tab.calls).to_contain_text(["Allowed", "Allowed", "Needs approval"])


async def test_a_stopped_call_stays_on_record_and_a_retry_asks_before_it_runs_again(tab, stack):
    os.mkfifo(pipe := stack.files / "pipe")
    read = file_call("read_text_file", path=pipe)
    stack.worker.say(read)
    stack.worker.say(read)
    await tab.open(always_allow=True)
    await tab.ask("Read the pipe.")
    await expect(tab.calls).to_contain_text("Running")
    await tab.button("Stop").click()
    await expect(tab.calls).to_contain_text("It may have run.")
    os.close(os.open(pipe, os.O_RDWR))  # ends the server's read

    await tab.page.reload()
    await expect(tab.page.get_by_role("switch", name="filesystem")).to_be_visible()
    await tab.button("Retry").click()
    await expect(tab.calls).to_contain_text(["Interrupted", "Needs approval"])
    assert "may have run" in results(stack.worker)[0]


async def test_a_retry_replaces_the_text_and_keeps_the_calls(tab, stack):
    stack.worker.say(file_call("list_allowed_directories"), call("nope"))
    stack.worker.say(text("First try."))
    stack.worker.say(text("Second try."))
    await tab.open(always_allow=True)
    await tab.ask("Look.")
    await tab.answered("First try.")
    await tab.button("Retry").click()
    await tab.answered("Second try.")
    await expect(tab.calls).to_contain_text(["Done", "Failed"])
    await expect(tab.calls.last).to_contain_text("filesystem__list_directory")
    await expect(tab.transcript.get_by_text("First try.")).to_be_hidden()
    assert stack.worker.requests[2].conversation.items == stack.worker.requests[1].conversation.items


async def test_failures_are_shown_and_a_message_that_is_too_long_does_not_spoil_the_chat(tab, stack):
    stack.worker.play(Overloaded("The `queue` is full."))
    stack.worker.play(ACCEPTED, text("Half an ans"), never := asyncio.Event())
    stack.worker.play(ContextOverflow("It does not fit."))
    await tab.open()
    await tab.ask("Hi.")
    await tab.answered("The queue is full.")
    await tab.button("Retry").click()
    await tab.shows("Half an ans")
    await tab.message.press("Escape")
    await tab.answered("Stopped.")
    await asyncio.wait_for(stack.worker.was_cancelled.wait(), DEADLINE)
    assert not never.is_set()
    await tab.ask("A whole book.")
    await tab.answered("It does not fit.")
    await tab.ask("A page.")
    await tab.answered("Hello.")
    said = [item.message.parts[0].text for item in stack.worker.conversation.items]
    assert said == ["Hi.", "Half an ans", "A page."]


async def test_items_of_any_kind_are_visible_and_go_back_unchanged(tab):
    items = [
        {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "sealed"},
        {
            "type": "function_call",
            "call_id": "c",
            "name": "launch",
            "arguments": '{"n":12345678901234567890}',
        },
        {"type": "novel_call", "id": "n", "action": {"query": "otters"}},
        {"type": "mcp_call", "id": "m", "name": "shot", "arguments": "{}", "images": [f"{tab.url}leak"]},
    ]
    events = [
        {"type": "response.output_item.done", "output_index": index, "item": item}
        for index, item in enumerate(items)
    ]
    summary = {"type": "response.reasoning_summary_text.delta", "output_index": 0, "summary_index": 0}
    events += [summary | {"delta": "In "}, summary | {"delta": "short."}]
    items[0] = items[0] | {"summary": [{"type": "summary_text", "text": "In short."}]}
    events.append({"type": "response.completed", "response": {"status": "completed"}})
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    await tab.page.route("**/v1/responses", lambda route: route.fulfill(body=stream))
    await tab.open()
    await tab.ask("One.")
    await expect(tab.calls).to_contain_text(['{"n":12345678901234567890}', "otters", "was not loaded"])
    await tab.shows("In short.")
    await tab.ask("Two.")
    await expect(tab.calls).to_have_count(6)
    assert tab.sent[1]["input"][1:5] == items
    assert tab.sent[1]["input"][5]["type"] == "function_call_output"


async def test_text_of_models_tools_and_users_stays_text_and_fetches_nothing(tab, stack):
    leak = f"{tab.url}leak"
    markup = (
        f'<img src="{leak}" onerror="document.title=1"><script>document.title=1</script>\n\n'
        f"![picture]({leak}) [run](javascript:document.title=1) [data](data:text/html,x) [near](/leak)\n\n"
        f'<link rel="prefetch" href="{leak}"><style>*{{background:url({leak})}}</style>\n\n'
        f'```"><iframe src="{leak}">\n</code><iframe src="{leak}">\n```\n'
    )
    (stack.files / "markup").write_text(markup)
    stack.worker.say(
        reasoning(markup), file_call("read_text_file", path=stack.files / "markup"), call(markup)
    )
    stack.worker.say(text(markup), text("The end."))
    await tab.open(always_allow=True)
    await tab.ask(markup)
    await tab.answered("The end.")
    await expect(tab.page.locator(".unformatted")).to_have_count(0)
    await expect(tab.calls.first).to_contain_text("<script>document.title=1</script>")
    await expect(tab.page.locator("body :is(script, style, link, iframe), main img")).to_have_count(0)
    targets = await tab.transcript.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert set(targets) == {leak}
    assert not [request.url for request in tab.requests if "leak" in request.url]
    assert all(request.url.startswith(tab.url) for request in tab.requests)
    assert await tab.page.title() != "1"
