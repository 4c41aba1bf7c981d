"""Writing, editing, finding and saving messages."""

import asyncio
import base64
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.edge.scripted_worker import text
from tests.edge.web.tab import file_call
from tests.edge.web.test_decisions import RESPONSES, said
from tests.edge.web.test_storage import noise_png

pytestmark = pytest.mark.asyncio(loop_scope="session")

PICTURE = noise_png(8)
# Resolves to whether the browser would go on to handle the file itself.
HAND_OVER = """(field, [kind, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    return field.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


async def edit(tab, original, replacement):
    await tab.page.locator(".question", has_text=original).get_by_label("Edit message").click()
    await expect(tab.message).to_have_value(original)
    await tab.ask(replacement)


async def test_an_edit_starts_a_branch_and_the_original_goes_on(tab, stack):
    await tab.open()
    for question in ("One.", "Tow.", "Three."):
        stack.worker.say(text(f"Re {question}"))
        await tab.ask(question)
        await tab.answered(f"Re {question}")
    await tab.message.fill("Unsent")
    await edit(tab, "Tow.", "Two.")
    await tab.answered("Hello.")
    assert said(stack.worker) == ["One.", "Re One.", "Two."]
    await expect(tab.transcript).not_to_contain_text("Three.")
    await expect(tab.message).to_have_value("Unsent")

    await tab.page.reload()
    await tab.shows("2 / 2")
    await tab.button("Earlier version").click()
    await tab.answered("Re Three.")
    await tab.ask("Four.")
    await tab.answered("Hello.")
    assert said(stack.worker) == ["One.", "Re One.", "Tow.", "Re Tow.", "Three.", "Re Three.", "Four."]


async def test_an_edit_after_a_call_asks_before_the_next_and_the_call_stays_on_record(tab, stack):
    for _ in range(2):
        stack.worker.say(file_call("list_allowed_directories"))
        stack.worker.say(text("Listed."))
    await tab.open(always_allow=True)
    await tab.ask("List.")
    await tab.answered("Listed.")
    await edit(tab, "List.", "List again.")
    await expect(tab.calls).to_contain_text(["Needs approval"])
    await expect(tab.page.get_by_label("Waits for your approval")).to_be_visible()
    await tab.button("Allow once").click()
    await tab.answered("Listed.")
    await expect(tab.page.get_by_label("Waits for your approval")).to_be_hidden()
    await tab.button("Earlier version").click()
    await expect(tab.page.locator(".bubble")).to_have_text("List.")
    await expect(tab.calls).to_contain_text(["Done"])


async def test_files_come_by_paste_drop_and_button_and_outlive_a_reload_and_an_edit(tab, stack):
    await tab.open()
    assert not await tab.message.evaluate(HAND_OVER, ["paste", "image.png", "image/png", list(PICTURE)])
    await expect(tab.page.locator("#composer")).to_contain_text("scripted cannot see pictures")
    assert not await tab.transcript.evaluate(HAND_OVER, ["drop", "a.ts", "video/mp2t", list(b"let a;")])
    await expect(tab.button("Remove a.ts")).to_be_visible()
    files = {"b.txt": b"Dropped.", "c.zip": b"PK\0\xff", "d.png": b"No picture."}
    async with tab.page.expect_file_chooser() as choosing:
        await tab.button("Attach pictures or files").click()
    for name, content in files.items():
        (stack.files / name).write_bytes(content)
    await (await choosing.value).set_files([stack.files / name for name in files])
    refusals = ["c.zip was not attached: it is not UTF-8", "d.png was not attached: it is a damaged"]
    await expect(tab.page.locator("#composer").get_by_role("alert")).to_contain_text(refusals)
    await tab.button("Remove b.txt").click()
    await tab.ask("Look.")
    await tab.answered("Hello.")
    await expect(tab.page.locator("#composer .attachment")).to_have_count(0)

    await tab.page.reload()
    await expect(tab.transcript.locator("img")).to_have_js_property("naturalWidth", 8)
    await edit(tab, "Look.", "Look again.")
    await tab.answered("2 / 2")
    for request, words in zip(stack.worker.requests, ("Look.", "Look again."), strict=True):
        picture, file, question = request.conversation.items[0].message.parts
        assert picture.image_url == f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"
        assert "a.ts" in file.text and "let a;" in file.text and question.text == words


async def test_search_finds_words_of_messages_whatever_their_accents(tab, stack):
    stack.worker.say(text("Try the crème brûlée."))
    await tab.open()
    await tab.ask("Café?")
    await tab.answered("brûlée")
    await tab.link("New chat").click()
    await expect(tab.transcript).not_to_contain_text("Café")
    await tab.ask(f"{'a' * 77}👩‍💻 needle")
    await tab.answered("Hello.")
    await tab.page.keyboard.press("Control+k")
    await expect(tab.page.get_by_label("Search chats")).to_be_focused()
    for query, found in {
        "cafe": ["Café?"],
        "BRULEE cafe": ["Café?…y the crème brûlée."],
        "needle": [f"{'a' * 77}……aaaaaa👩‍💻 needle"],
        "needle cafe": [],
    }.items():
        await tab.page.get_by_label("Search chats").fill(query)
        await expect(tab.page.locator("#conversations a")).to_have_text(found)


async def test_a_double_click_on_send_does_not_stop_the_answer(tab, stack):
    stack.worker.say(text("Go"), go_on := asyncio.Event(), text("ing on."))
    await tab.open()
    await tab.ask("One.")
    await tab.shows("Go")
    await tab.button("Stop").hover()
    await tab.page.mouse.down(click_count=2)
    await tab.page.mouse.up(click_count=2)
    go_on.set()
    await tab.answered("Going on.")


async def test_a_message_that_did_not_get_out_says_so_and_blames_no_server(tab):
    await tab.open()
    await tab.page.route(RESPONSES, lambda route: route.abort())
    await tab.page.route("**/mcp", lambda route: route.abort())
    await tab.ask("Anyone?")
    await tab.answered("Trunkline cannot be reached.")
    await tab.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await expect(tab.page.locator("#problems")).to_have_text("Trunkline cannot be reached. Trying again…")


async def test_settings_reach_the_model_and_a_chat_is_saved_as_markdown(tab, stack):
    (stack.files / "fenced").write_text("```")
    stack.worker.say(file_call("read_text_file", path="fenced"))
    stack.worker.say(text("A fence."))
    await tab.open(always_allow=True)
    await tab.button("Settings").click()
    await tab.page.get_by_label("Top-k").fill("7")
    await tab.page.get_by_label("Temperature").fill("0")
    await tab.button("Save").click()
    await tab.ask("Read")
    await tab.answered("A fence.")
    sampling = stack.worker.conversation.sampling
    assert (sampling.top_k, sampling.HasField("temperature"), sampling.HasField("top_p")) == (7, True, False)
    async with tab.page.expect_download() as saving:
        await tab.button("Save as Markdown").click()
    assert Path(await (await saving.value).path()).read_text() == (
        "# Read\n\n## You\n\nRead\n\n## scripted\n\nCalled filesystem / read_text_file:\n\n"
        '```\n{"path": "fenced"}\n```\n\n````\n```\n````\n\nA fence.\n'
    )
