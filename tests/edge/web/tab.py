"""A browser tab, driven as a person would, that notes each request and each error of the page."""

import json

from playwright.async_api import expect

from tests.edge.scripted_worker import MODEL, call

expect.set_options(timeout=20_000)


def file_call(name, **arguments):
    return call(name, json.dumps(arguments, default=str))


class Tab:
    def __init__(self, page, url):
        self.page = page
        self.url = url
        self.requests = []
        self.errors = []
        self.transcript = page.locator("#transcript")
        self.calls = page.locator(".call")
        self.message = page.get_by_label("Message", exact=True)
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("console", self._note_blocked)

    def _note_blocked(self, message):
        """The policy is the second line of defence, so the page must never run into it."""
        if "Content Security Policy" in message.text:
            self.errors.append(message.text)

    async def open(self, always_allow=False):
        await self.page.goto(self.url)
        await expect(self.page.get_by_label("Model", exact=True)).to_have_value(MODEL)
        if always_allow:
            await self.link("Servers").click()
            await self.server("filesystem").get_by_role("switch", name="Always allow").click()
            await self.link("Chat").click()
            await expect(self.message).to_be_focused()

    async def another(self):
        """A second tab at the same address."""
        other = Tab(await self.page.context.new_page(), self.page.url)
        other.errors = self.errors
        await other.open()
        return other

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def server(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    async def ask(self, question):
        await expect(self.button("Send")).to_be_visible()
        await self.message.fill(question)
        await self.message.press("Enter")

    async def shows(self, text):
        await expect(self.transcript).to_contain_text(text)

    async def answered(self, text):
        await self.shows(text)
        await expect(self.button("Retry")).to_be_visible()

    @property
    def sent(self):
        """The bodies of its requests for an answer."""
        return [request.post_data_json for request in self.requests if request.url.endswith("/v1/responses")]
