from playwright.async_api import expect

from tests.edge.scripted_worker import MODEL
from tests.edge.web.stack import running_browser


async def test_an_example_runs_on_the_page_with_a_key_and_nothing_comes_from_elsewhere(keyed_edge):
    origin, asked, problems = f"http://127.0.0.1:{keyed_edge.port}/", [], []
    async with running_browser() as browser:
        page = await browser.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
        await page.goto(f"{origin}docs")
        await page.get_by_text("Create a response").click()
        await page.locator("textarea").fill('{"model": "MODEL", "input": "Mine."}')
        await page.get_by_role("button", name="Execute").click()
        await expect(page.locator(".live-responses-table")).to_contain_text("401", timeout=20_000)
        await page.get_by_role("button", name="Authorize", exact=True).click()
        await page.locator(".auth-container input").first.fill("the-key")
        async with page.expect_response(f"{origin}v1/models"):
            await page.get_by_role("button", name="Apply credentials").first.click()
        await page.get_by_role("button", name="Close").last.click()
        mine = f'{{"model": "{MODEL}", "input": "Mine."}}'
        await expect(page.locator("textarea")).to_have_value(mine, timeout=20_000)
        await page.get_by_role("button", name="Execute").click()
        await expect(page.locator(".live-responses-table")).to_contain_text("Hello.", timeout=20_000)

        # With the key that the web page remembers, nothing need be typed.
        await page.evaluate("localStorage.setItem('trunkline.key', 'the-key')")
        await page.reload()
        await page.get_by_text("Create a response").click()
        await page.get_by_role("button", name="Execute").click()
        await expect(page.locator(".live-responses-table")).to_contain_text("Hello.", timeout=20_000)
    assert problems == []
    assert [url for url in asked if not url.startswith((origin, "data:", f"blob:{origin}"))] == []
