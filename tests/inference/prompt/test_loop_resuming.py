"""A render that goes on from the last one gives the bytes of a full render, and works only on what is new."""

import gc
import random
import weakref

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.inference.prompt.cases import (
    REAL,
    disorderly,
    every_template,
    source,
    template,
    writer_of,
    written,
)
from tests.support.conversations import assistant, call, function, reasoning, result, system, user
from trunkline_inference.prompt import writer as writer_module
from trunkline_inference.prompt.environment import compile_template
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_runtime.errors import InvalidRequest

STOCK = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
START = """\
{% set ns = namespace(n=0, last=none, seen=[]) %}{% set items = messages %}\
{% macro shown(m) %}{{ m.n }}{{ ns.n }}{% endmacro %}\
{% macro counted() %}{% set other.n = other.n + 1 %}{{ other.n }}{% endmacro %}\
{% macro total() %}{{ messages | length }}{% endmacro %}{% macro indirect() %}{{ total() }}{% endmacro %}\
{% set other = namespace(n=0) %}{% set turn = cycler(1, 2, 3) %}{% set comma = joiner() %}\
{% set size = messages | length %}{% set lazy = range(99) | select %}{% set boxed = [ns] %}"""
SETUPS = [
    "",
    "{% set items = messages[1:] %}",
    "{% set items = messages[::-1] %}",
    "{% set items = messages | select %}",
    "{% set ns.n = size // 3 %}",
    "{% set other = ns if size is even else other %}",
    "{% set ns.last = cycler(1, 2, 3) %}",
    "{% macro shown(m) %}{{ size }}{% endmacro %}",
    "{% if size is even %}{% set counted = total %}{% endif %}",
    "{% macro range(a, b) %}{{ b }}{% endmacro %}",
    "{% for m in messages %}{% if m.role == 'a' %}{% set ns.n = loop.index0 %}{% endif %}{% endfor %}",
]
# Some of these read only what is near, and the others only look as if they did.
STEPS = [
    *("{{ m }}", "{{ m.n }}", "{{ shown(m) }}", "{{ counted() }}", "{{ indirect() }}", "{{ size }}"),
    *(f"{{{{ loop.{fact} }}}}" for fact in ("index", "first", "last", "previtem", "nextitem", "revindex")),
    *("{{ loop.cycle(1, 2, 3) }}", "{{ loop.changed(m.role) }}", "{{ loop | length }}", "{{ setting }}"),
    *(f"{{{{ items[{at}] }}}}" for at in ("loop.index0 - 1", "loop.index + 2", "0", "-1", "9", "size - 1")),
    *("{{ items[loop.index:] | length }}", "{{ messages[loop.index] }}", "{{ items | length }}"),
    *("{{ turn.next() }}", "{{ comma() }}", "{{ lazy | first }}", "{{ boxed[0].n }}", "{{ ns }}"),
    "{% set ns.n = ns.n + 1 %}{{ other.n }}",
    "{% set ns.seen = ns.seen + [m.n] %}",
    "{% set box = boxed[0] %}{% set box.n = box.n + 2 %}",
    "{% if ns.last %}{{ ns.last.next() }}{% else %}{% set ns.last = cycler(4, 5, 6) %}{% endif %}",
    "{{ ns.kept is sameas loop.previtem }}{% set ns.kept = m %}",
    "{% if m.n == 2 %}{% break %}{% endif %}",
    "{% if m.role == 'a' %}{% continue %}{% endif %}",
    "{% if loop.index0 > ns.n %}late{% endif %}",
    "{% for n in range(loop.index, items | length) %}{{ n }}{% endfor %}",
    "{% for n in range(loop.index, items | length) %}{{ n }}"
    "{% if items[n].role == 'a' %}{% break %}{% endif %}{% endfor %}",
    "{% for n in range(loop.index, items | length) %}{{ loop.length }}{% break %}{% endfor %}",
    "{% for other in messages %}{% if other.n == m.n %}={% endif %}{% endfor %}",
]
FRAMES = [
    "LOOP{% endfor %}",
    "LOOP{% else %}none{% endfor %}",
    "{% if size % 4 %}LOOP{% endfor %}{% endif %}",
    "{% filter upper %}LOOP{% endfor %}{% endfilter %}",
    "{% set text %}LOOP{% endfor %}{% endset %}{{ text | length }}",
]
# Python takes several of these for equal.
VALUES = [0, 0.0, -0.0, False, 1, True, 2, "1", None, {"a": 1, "b": 2}, {"b": 2, "a": 1}, [1], [1.0], (1,)]


def histories(rng):
    """Mostly each extends the one before. Its messages are new objects, as reshaped ones are."""

    def message():
        return {"role": rng.choice("abb"), "n": rng.choice(VALUES)}

    messages = [message() for _ in range(rng.randrange(12))]
    for _ in range(8):
        yield [dict(each) if rng.random() < 0.5 else each for each in messages]
        messages = messages[: rng.choice([None, None, None, -1, -3])]
        if messages and rng.random() < 0.4:
            old = messages[at := rng.randrange(len(messages))]
            messages[at] = old | {"n": rng.choice([each for each in VALUES if each == old["n"]] + VALUES[:1])}
        messages += [message() for _ in range(rng.randrange(4))]


def test_a_random_template_renders_each_turn_as_the_stock_sandbox_does():
    rng = random.Random(0)
    for number, step in enumerate(STEPS * 2):
        is_plain = number < len(STEPS)
        body = "".join([step] if is_plain else rng.sample([step, rng.choice(STEPS)], 2))
        setup, frame = ("", FRAMES[0]) if is_plain else (rng.choice(SETUPS), rng.choice(FRAMES))
        check(setup, frame, body, rng)


@pytest.mark.parametrize("setup", SETUPS)
def test_what_comes_before_a_loop_counts(setup):
    body = "{% set ns.n = ns.n + 1 %}{{ shown(m) }}{{ counted() }}{{ ns.last.next() if ns.last }}"
    scan = "{% for n in range(loop.index, items | length) %}{{ n }}{% break %}{% endfor %}"
    check(setup, FRAMES[0], body + scan * ("select" not in setup), random.Random(0))


def check(setup, frame, body, rng):
    text = (
        START + setup + frame.replace("LOOP", "{% for m in items %}" + body + ";") + "{{ ns.n }}{{ ns.seen }}"
    )
    ours, stock, records = compile_template(text), STOCK.from_string(text), {}
    for messages in histories(rng):
        variables = {"setting": rng.choice([1, 1, 1, True])}
        try:
            expected = stock.render(variables, messages=messages)
        except Exception:
            with pytest.raises(InvalidRequest):
                ours.run(messages, [], variables, records=records)
        else:
            if " at 0x" not in expected.lower():  # an object's address
                assert ours.run(messages, [], variables, records=records) == expected, text


@pytest.mark.parametrize(
    ("text", "turns"),
    [
        (
            "{% set a = namespace(n=0) %}{% set b = a if messages | length > 3 else namespace(n=0) %}"
            "{% for m in messages %}{% set a.n = m %}{{ b.n }}{% endfor %}",
            ["abc", "abcd"],
        ),
        (
            "{% for m in messages %}{{ messages[8] if loop.first }}{% if m == 'x' %}{% break %}{% endif %}"
            "{% endfor %}",
            ["abcdx...1", "abcdex..1", "abcdex..2"],
        ),
        (
            "{% for m in messages %}{% if m == 'x' %}{% continue %}{% endif %}{{ m }}{% else %}!{% endfor %}",
            ["abx", "abxx"],
        ),
    ],
    ids=["two names for a namespace", "a look far ahead", "else"],
)
def test_rare_loops_are_not_resumed_wrongly(text, turns):
    ours, records = compile_template(text), {}
    for messages in map(list, turns):
        assert ours.run(messages, [], {}, records=records) == STOCK.from_string(text).render(
            messages=messages
        )


def round_of(number):
    return [reasoning("Hm."), call("read", {"n": number}, f"call{number}"), result("ok", f"call{number}")]


@every_template
def test_a_long_run_gets_the_prompts_of_a_writer_that_has_seen_nothing(name):
    rng, warm = random.Random(name), writer_of(template(name))
    items, settings = [system("Rules."), user("Go."), *round_of(0)], {}
    for number in range(1, 20):
        kind = rng.randrange(8)
        if kind == 0:
            items += [reasoning("So."), assistant("Done."), user(rng.choice(["More.", "Go."]))]
        elif kind == 1:
            items = items[: -rng.randint(1, 3)] + disorderly(rng.random(), 5)[0]
        elif kind == 2:
            tools = [function(rng.choice(["read", "write"]), {"n": {"type": "integer"}})]
            settings = {"reasoning_effort": rng.choice(["", "none", "high"]), "tools": tools}
        items += round_of(number)
        assert written(warm, items, **settings) == written(writer_of(template(name)), items, **settings)


def counting_reads(name, monkeypatch):
    """Returns a writer, and a function that gives the attribute reads of one of its renders."""
    chat_template = ChatTemplate(source(name))
    environment, reads = chat_template.probe.program.template.environment, []
    for method in ("getattr", "getitem"):
        read = getattr(environment, method)
        monkeypatch.setattr(environment, method, lambda *given, read=read: reads.append(1) or read(*given))
    written(writer := writer_of(chat_template), [user("The first render also probes the template.")])

    def work(num_rounds, tenant=""):
        reads.clear()
        items = [user("Go."), *(item for n in range(num_rounds) for item in round_of(n))]
        written(writer, items, (), tenant=tenant)
        return len(reads)

    return work


# These look at all the messages for each one, so they run in full.
_REREADING = ("gpt-oss", "Solar", "glimmer", "DeepSeek-V4")
# These first glance at every message, to find the last question.
_GLANCING = ("Qwen3-0", "Qwen3.5", "qwen38", "gemma", "Mistral")


@pytest.mark.parametrize("name", ["json_calls", *(n for n in REAL if not any(w in n for w in _REREADING))])
def test_a_turn_does_not_render_its_history_again(name, monkeypatch):
    work = counting_reads(name, monkeypatch)
    short, long = ([work(count), work(count + 1)][1] for count in (10, 60))
    assert long - short <= 50 * 6 * any(word in name for word in _GLANCING)


def test_a_render_with_a_new_question_does_not_displace_that_of_the_run():
    text = (
        "{% set asked = messages | select('eq', 'user') | list | length %}"
        "{% for m in messages %}{{ note(m) }}{{ asked }}{% endfor %}"
    )
    ours, records, passes, run = compile_template(text), {}, [], ["user", *["tool"] * 50]
    variables = {"note": passes.append}
    for messages in (run, [*run, "tool", "user"], [*run, "tool"]):
        passes.clear()
        ours.run(messages, [], variables, records=records)
    assert len(passes) == 2


def test_records_keep_no_chain_of_old_renders():
    class Message(dict):
        pass

    ours = compile_template(
        "{% set lazy = [] | select %}{% for m in messages %}{{ lazy is none }}{% endfor %}"
    )
    records, seen = {}, []
    for _ in range(6):
        seen.append(weakref.ref(message := Message()))
        ours.run([message], [], {}, records=(records := dict(records)))
    gc.collect()
    assert [each() is not None for each in seen] == [False] * 4 + [True] * 2


def test_tenants_share_no_render(monkeypatch):
    work = counting_reads("json_calls", monkeypatch)
    assert work(30, "one") == work(30, "two") > 5 * work(30, "one")


def test_old_renders_are_forgotten(monkeypatch):
    monkeypatch.setattr(writer_module, "_MAX_RECORD_CHARACTERS", 100_000)
    work = counting_reads("json_calls", monkeypatch)
    cold = min(work(30, str(tenant)) for tenant in range(6))
    assert work(30, "0") == cold > 5 * work(30, "5")
