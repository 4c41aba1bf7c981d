import re

import psutil
import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from tests.edge.client import running_edge
from trunkline_runtime.key_file import Grant, KeyFile

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_failed_fetch_of_the_servers_is_retried_and_tools_come_back(tab):
    await tab.page.route("**/mcp", lambda route: route.fulfill(status=503))
    await tab.open()
    await expect(tab.page.locator("#problems")).to_contain_text("cannot be listed")
    await tab.ask("One.")
    await tab.answered("Sent without tools")
    await tab.page.unroute("**/mcp")
    await expect(tab.page.get_by_role("switch", name="filesystem")).to_be_checked()
    await tab.ask("Two.")
    await tab.shows("filesystem: 14 tools")

    await tab.link("Servers").click()
    await expect(tab.server("filesystem")).to_contain_text(re.compile("ready.*14 tools.*list_directory"))
    await expect(tab.server("missing")).to_contain_text(re.compile("failed.*no-such-program"))
    async with tab.page.expect_response("**/mcp/missing/reconnect") as reconnecting:
        await tab.server("missing").get_by_role("button", name="Reconnect").click()
    assert (await reconnecting.value).status == 200


async def test_a_crash_is_counted_and_a_failed_reconnect_is_forgotten_after_the_outage(tab, stack):
    await tab.page.goto(f"{tab.url}#servers")
    files = tab.server("filesystem")
    await expect(files).to_contain_text("14 tools")
    [process] = [child for child in psutil.Process().children() if str(stack.files) in child.cmdline()]
    process.kill()
    await expect(files).to_contain_text(re.compile("ready.*gone down 1 time. The last reason: The server"))

    await tab.page.route("**/mcp{,/**}", lambda route: route.abort())
    await files.get_by_role("button", name="Reconnect").click()
    await expect(tab.page.get_by_text("filesystem was not reconnected")).to_be_visible()
    await tab.page.unroute_all()
    await expect(tab.page.get_by_text("filesystem was not reconnected")).to_be_hidden()


async def test_the_page_loads_without_the_key_and_asks_for_it(tab, stack, tmp_path):
    secret = (keys := KeyFile(tmp_path)).add("ada", Grant())
    async with running_edge(
        replace(stack.config, state_dir=str(tmp_path)), stack.broker, [stack.worker.address]
    ) as edge:
        await edge.until_health(200)
        await tab.page.goto(f"http://127.0.0.1:{edge.port}/")
        for key in ("wrong", secret):
            await tab.page.get_by_label("API key", exact=True).fill(key)
            await tab.button("Connect").click()
            if key == "wrong":
                await expect(tab.page.get_by_text("The server refused that key.")).to_be_visible()
        await expect(tab.page.get_by_label("Model", exact=True)).to_have_value("scripted")
        await tab.ask("Hi.")
        await tab.answered("Hello.")
        refused = await tab.page.request.post(f"http://127.0.0.1:{edge.port}/render", data={"pieces": []})
        assert refused.status == 401
        keys.revoke("ada")
        await tab.page.reload()
        await expect(tab.page.get_by_text("has been revoked")).to_be_visible()
        await tab.page.close()
