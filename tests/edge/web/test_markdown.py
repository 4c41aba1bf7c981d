import asyncio
import json
import random
import re
import signal
import subprocess
import sys

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.edge.scripted_worker import text
from trunkline_edge.web import markdown, renderer
from trunkline_edge.web.markdown import Piece
from trunkline_runtime.errors import Overloaded, Unavailable

pytestmark = pytest.mark.asyncio(loop_scope="session")

LOAD = """async () => {
    const { patch } = await import("/assets/dom.js");
    const { markdown } = await import("/assets/markdown/views.js");
    const hidden = document.body.appendChild(Object.assign(document.createElement("div"), { hidden: true }));
    window.blank = () => hidden.appendChild(document.createElement("div"));
    window.show = (parent, text, isComplete = true) => patch(parent, markdown(text, "", isComplete));
    window.formatted = async (parent) => {
        while (parent.querySelector(".unformatted")) {
            await new Promise((resolve) => document.addEventListener("formatted", resolve, { once: true }));
        }
        return parent.firstChild;
    };
    window.drawn = async (pieces) => {
        const parent = blank();
        let text = "";
        for (const piece of ["", ...pieces]) {
            show(parent, (text += piece));
            await formatted(parent);
        }
        return parent.firstChild;
    };
}"""
PIECES = [
    *("\n", "\n", "\n", "\n\n", "\r\n", " ", "    ", "\t", "word", "1", "é", "😀", "\\", "!", ":", '"', "'"),
    *("*", "**", "***", "_", "~~", "`", "```", "```js", "~~~", "# ", "> ", "- ", "1. ", "2", ". ", "[x] "),
    *("[", "]", "(", ")", "](", "|", "|a|b|\n", "|-|-|", "---", "-", "<", ">", "<b>", "/*", "//"),
    *("http://a.example", "javascript:", "](data:x)", "](https://b.example)"),
]
LINK = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer">{1}</a>'
CODE = '<div class="code-block"><div class="code-bar">{0}</div><pre><code>{1}</code></pre></div>'
EXAMPLES = {
    "*a* ***b*** ~~c~~": "<p><em>a</em> <em><strong>b</strong></em> <del>c</del></p>",
    "**a *b* c**, **`d`**:": "<p><strong>a <em>b</em> c</strong>, <strong><code>d</code></strong>:</p>",
    "a\n\n    if b:\n        c": "<p>a</p>" + CODE.format("text", "if b:\n    c"),
    "```src/a.py\nb\n```": CODE.format("src/a.py", "b"),
    "这是**重点**内容": "<p>这是<strong>重点</strong>内容</p>",
    "`` a`*b* `` `<i>": "<p><code>a`*b*</code> `&lt;i&gt;</p>",
    "# A\nb\nc\n\n---": "<h2>A</h2><p>b<br>c</p><hr>",
    "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
    "- [x] main.py": '<ul><li class="task"><input type="checkbox" disabled="" checked="">'
    "<p>main.py</p></li></ul>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "[a](http://a.example/b_(c))": f"<p>{LINK.format('http://a.example/b_(c)', 'a')}</p>",
    "(http://a.example/_b_c).": f"<p>({LINK.format(*['http://a.example/_b_c'] * 2)}).</p>",
    "![a](http://a.example)": f"<p>{LINK.format('http://a.example', 'Image: a')}</p>",
    "a|b\n-|-:\nc\\|d<br>e|`f | g`|": '<div class="card table"><table><thead><tr><th>a</th>'
    '<th class="right">b</th></tr></thead><tbody><tr>'
    '<td>c|d<br>e</td><td class="right"><code>f | g</code></td></tr></tbody></table></div>',
}
AS_WRITTEN = [
    "snake_case_name, __init__.py, 2*3**4**5, a * b, *args, **kwargs",
    "Like this:\nif a:\n    b()\n\tc()",
    "Write <br>, &lt; or <std::vector>.",
    r"\( x^2 \), \[ {a}_1 * b_{2} \], $$a *b* c$$",
    "[the config](src/config.py) ![a](b.png) [c](javascript:d)",
    r"C:\Users\me\.config, \\host\share\*.txt, \d+\.\*c\*",
    "make \\\n  all",
    "http://a.example/b%20c",
]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def page(browser, stack):
    opened = await browser.new_page()
    await opened.goto(stack.url)
    await opened.evaluate(LOAD)
    yield opened
    await opened.close()


async def test_markdown_is_read_as_models_write_it(page):
    read = "texts => Promise.all(texts.map(async text => (await drawn([text])).innerHTML))"
    drawn = await page.evaluate(read, list(EXAMPLES))
    drawn = [re.sub("<button.*?</button>", "", html) for html in drawn]
    assert dict(zip(EXAMPLES, drawn, strict=True)) == EXAMPLES


async def test_nothing_that_a_programmer_needs_is_dropped(page):
    read = """texts => Promise.all(texts.map(async text => {
        const shown = document.body.appendChild(await drawn([text]));
        return shown.innerText;
    }))"""
    assert await page.evaluate(read, AS_WRITTEN) == AS_WRITTEN
    assert await page.evaluate("async () => (await drawn(['half \\ud83d'])).textContent") == "half \ufffd"


async def test_colours_change_no_character_of_the_code(page):
    chance = random.Random(1)
    code = "".join(chance.choices([piece for piece in PIECES if "\r" not in piece], k=400))
    read = "async text => (await drawn([text])).querySelector('pre')"
    for language in ("js", "rust", "python", "sh", "json", "yaml", "html", "css", "sql", "diff"):
        block = await page.evaluate_handle(read, f"{'`' * 99}{language}\n{code}")
        assert await block.evaluate("pre => [pre.textContent, !!pre.querySelector('span')]") == [code, True]


async def test_any_text_draws_the_same_in_pieces_as_whole_and_links_only_to_the_web(page):
    chance = random.Random(0)
    texts = [chance.choices(PIECES, k=chance.randrange(60)) for _ in range(500)]
    # Each step waits for a request, so a text arrives in a few parts.
    texts = [["".join(pieces[at : at + 4]) for at in range(0, len(pieces), 4)] for pieces in texts]
    faults = """async texts => (await Promise.all(texts.map(async pieces => {
        const whole = await drawn([pieces.join("")]);
        const isSafe = [...whole.querySelectorAll("a")].every(link => /^https?:/.test(link.href));
        return (!isSafe || whole.querySelector("b") || !whole.isEqualNode(await drawn(pieces))) && pieces;
    }))).filter(Boolean)"""
    assert await page.evaluate(faults, texts) == []


@pytest_asyncio.fixture(loop_scope="session")
async def sent(page):
    """The texts of each request for rendering."""
    requests = []

    def note(request):
        if request.url.endswith("/render"):
            requests.append([piece["text"] for piece in request.post_data_json["pieces"]])

    page.on("request", note)
    yield requests
    page.remove_listener("request", note)


async def test_blocks_that_have_ended_are_not_read_again(page, sent):
    await page.evaluate("pieces => drawn(pieces)", ["a\n\n" * 50, "b\n\n"])
    assert sent == [["a\n\n" * 50], ["a\n\nb\n\n"]]


async def test_a_long_unfinished_block_grows_in_place_and_is_sent_again_only_when_it_is_much_longer(
    page, sent
):
    grow = """async code => {
        const parent = blank();
        show(parent, "```\\n" + code, false);
        await formatted(parent);
        show(parent, "```\\n" + code + "more", false);
        await drawn(["other"]);
        const shown = parent.querySelector("pre").textContent;
        show(parent, "```\\n" + code + "more", true);
        await formatted(parent);
        return shown;
    }"""
    code = "line\n" * 1000
    assert await page.evaluate(grow, code) == f"{code}more"
    assert sent == [[f"```\n{code}"], ["other"], [f"```\n{code}more"]]


async def test_many_texts_share_a_request_and_a_very_long_one_takes_several(page, sent):
    await page.evaluate("texts => Promise.all(texts.map(text => drawn([text])))", ["*a*"] * 300)
    assert len(sent[0]) == 300
    count = "async text => (await drawn([text])).querySelectorAll('em').length"
    assert await page.evaluate(count, f"*a* {'b' * 1000}\n\n" * 300) == 300


async def test_text_is_plain_while_the_edge_is_down_and_formatted_when_it_is_back(tab, stack):
    stack.worker.say(text("A **bold** word."))
    await tab.page.route("**/render", lambda route: route.abort())
    await tab.open()
    async with tab.page.expect_event("requestfailed"):
        await tab.ask("Hi.")
    await tab.answered("A **bold** word.")
    await tab.page.unroute("**/render")
    await expect(tab.transcript.locator(".markdown strong")).to_have_text("bold")


def text_in(nodes):
    return "".join(node if isinstance(node, str) else text_in(node["children"]) for node in nodes)


async def test_text_that_is_too_slow_or_too_deep_still_shows_and_is_not_logged():
    # Pygments takes quadratic time over comments that never close. Only CPU time is limited here.
    slow, deep = "/* " * 60_000, "> " * 200 + "word"
    requests = [[{"text": deep}], [{"text": slow, "language": "css"}, {"text": "later"}]]
    lines = "".join(f"{json.dumps(pieces)}\n" for pieces in requests)
    command = [sys.executable, "-P", "-m", markdown.__name__]
    child = await asyncio.to_thread(subprocess.run, command, input=lines, capture_output=True, text=True)
    answers = [[text_in(piece["nodes"]) for piece in json.loads(line)] for line in child.stdout.splitlines()]
    assert (answers, child.stderr) == ([[deep], [slow]], "")


async def test_a_rendering_that_takes_long_stalls_nothing(stack):
    one, request = renderer.Renderer(), renderer.RenderRequest([Piece("a")])
    first = await one.render(request)
    one._child.process.send_signal(signal.SIGSTOP)
    rendering = asyncio.create_task(one.render(request))
    assert (await stack.edge.http.get("/health")).status_code == 200
    assert not rendering.done()
    one._child.process.send_signal(signal.SIGCONT)
    assert await rendering == first


async def test_a_request_that_is_too_large_is_refused(stack):
    for pieces, status in ([{"text": "a" * 100_001}] * 2, 413), ([{"text": ""}] * 501, 400), ([{}], 400):
        assert (await stack.edge.http.post("/render", json={"pieces": pieces})).status_code == status


async def test_the_queue_is_bounded_and_a_dead_process_is_replaced():
    one, request = renderer.Renderer(), renderer.RenderRequest([Piece("a")])
    renderings = (one.render(request) for _ in range(renderer.MAX_PENDING + 1))
    first, *_, last = await asyncio.gather(*renderings, return_exceptions=True)
    assert isinstance(last, Overloaded)
    one._child.process.kill()
    with pytest.raises(Unavailable):
        await one.render(request)
    assert await one.render(request) == first
