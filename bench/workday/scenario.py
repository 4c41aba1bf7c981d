"""The stretch of work: three tasks with follow-ups, a sub-agent, a compaction and a restart.

Sizes are in characters, before scaling. They and the requests' shapes are those of real agents, as
`bench/README.md` lists. Nothing here may change to suit a server.
"""

import inspect
import itertools
import json
import math
import pydoc
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bench.replay.reasoning import REASONING_CHARACTERS, thoughts

Item = dict[str, Any]

_INSTRUCTIONS, _PROJECT_NOTES, _ENVIRONMENT = 720, 2000, 950
_TOOLS = {"exec_command": 1440, "write_stdin": 700, "apply_patch": 910, "view_image": 290}
_PARENT_TOOLS = _TOOLS | {"spawn_agent": 5510, "send_input": 1510, "wait_agent": 1620}
_TASK, _FOLLOW_UP, _TEXT_BESIDE_CALL, _ANSWER = 1100, 250, 230, 700
_SUMMARY_REQUEST, _SUMMARY = 270, 2000
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class _Step:
    tool: str
    arguments: int
    result: int
    seconds: float


# An agent searches, reads, edits and runs the tests, again and again.
_STEPS = (
    _Step("exec_command", 90, 900, 0.1),
    _Step("exec_command", 90, 3000, 0.1),
    _Step("apply_patch", 880, 700, 0.1),
    _Step("exec_command", 100, 1450, 10),
)


@dataclass(frozen=True)
class Turn:
    cause: str  # why its prompt has new tokens
    request: dict[str, Any]


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Restart:
    """The server is stopped in an orderly way, and started again, while the user is away."""


Event = Turn | Pause | Restart


def workday(scale: float) -> Iterator[Event]:
    texts = _Texts(scale)
    for task in (_first_task, _second_task, _third_task):
        yield from task(texts)


def _first_task(texts: "_Texts") -> Iterator[Event]:
    agent = _Agent(texts, _PARENT_TOOLS, day=4)
    yield from agent.run(_TASK, "new_session", num_calls=8)
    yield Pause(45)
    yield from agent.run(_FOLLOW_UP, "follow_up", num_calls=4)
    yield Pause(15)
    yield from agent.run(_FOLLOW_UP, "follow_up", num_calls=0)
    yield Pause(120)


def _second_task(texts: "_Texts") -> Iterator[Event]:
    agent, helper = _Agent(texts, _PARENT_TOOLS, day=4), _Agent(texts, _TOOLS, day=4)
    agent.hear(_TASK, "new_session")
    yield from agent.work(2)
    yield agent.call("spawn_agent", _FOLLOW_UP)
    yield from helper.run(_FOLLOW_UP, "sub_agent", num_calls=3)
    agent.get_result(helper.items[-1]["content"][0]["text"], "sub_agent")
    yield from agent.work(2)
    yield agent.answer(_ANSWER)
    yield from (Pause(60), Restart(), Pause(60))
    yield from agent.run(_FOLLOW_UP, "restart", num_calls=4)
    yield Pause(30)
    yield from agent.run(_FOLLOW_UP, "follow_up", num_calls=0)
    yield Pause(120)


def _third_task(texts: "_Texts") -> Iterator[Event]:
    agent = _Agent(texts, _PARENT_TOOLS, day=5)
    yield from agent.run(_TASK, "new_session", num_calls=4)
    yield Pause(30)
    agent.hear(_FOLLOW_UP, "follow_up")
    yield from agent.work(6)
    yield agent.compact()
    yield from agent.work(2)
    yield agent.answer(_ANSWER)
    yield Pause(45)
    yield from agent.run(_FOLLOW_UP, "follow_up", num_calls=0)


class _Texts:
    """Successive passages of Python's own manual and source, and the texts that all sessions share."""

    def __init__(self, scale: float) -> None:
        self._scale = scale
        self._prose = itertools.chain.from_iterable(f"{passage} " for passage in thoughts(2000))
        self._code = itertools.cycle(inspect.getsource(statistics) + inspect.getsource(pydoc))
        self.instructions, self.notes = self.prose(_INSTRUCTIONS), self.prose(_PROJECT_NOTES)
        self.environment = self.prose(_ENVIRONMENT)
        self.descriptions = {name: self.prose(size) for name, size in _PARENT_TOOLS.items()}

    def prose(self, size: int) -> str:
        return self._take(self._prose, size)

    def code(self, size: int) -> str:
        return self._take(self._code, size)

    def _take(self, characters: Iterator[str], size: int) -> str:
        return "".join(itertools.islice(characters, round(size * self._scale))).strip() or "."


@dataclass
class _Agent:
    """One session's history. It only grows, until a compaction."""

    texts: _Texts
    tools: dict[str, int]
    day: int
    items: list[Item] = field(default_factory=list)
    _cause: str = ""
    _steps: Iterator[_Step] = field(default_factory=lambda: itertools.cycle(_STEPS))

    def __post_init__(self) -> None:
        context = f"{self.texts.notes}\nToday is 2027-01-{self.day:02}.\n{self.texts.environment}"
        self.items += [_message("developer", self.texts.instructions), _message("user", context)]

    def run(self, size: int, cause: str, num_calls: int) -> Iterator[Event]:
        self.hear(size, cause)
        yield from self.work(num_calls)
        yield self.answer(_ANSWER)

    def hear(self, size: int, cause: str) -> None:
        self.items.append(_message("user", self.texts.prose(size)))
        self._cause = cause

    def work(self, num_calls: int) -> Iterator[Event]:
        for step in itertools.islice(self._steps, num_calls):
            yield self.call(step.tool, step.arguments)
            yield Pause(step.seconds)
            self.get_result(self.texts.code(step.result), "tool_result")

    def call(self, tool: str, size: int) -> Turn:
        arguments = json.dumps({"input": self.texts.code(size)})
        call = {"type": "function_call", "call_id": f"call_{len(self.items)}", "name": tool}
        return self._turn(_TEXT_BESIDE_CALL, call | {"arguments": arguments})

    def get_result(self, text: str, cause: str) -> None:
        call_id = self.items[-1]["call_id"]
        self.items.append({"type": "function_call_output", "call_id": call_id, "output": text})
        self._cause = cause

    def answer(self, size: int) -> Turn:
        return self._turn(size)

    def compact(self) -> Turn:
        """A user message asks for a summary. The user's own messages stay, and the summary follows them."""
        kept = [item for item in self.items if item.get("role") in ("developer", "user")]
        self.hear(_SUMMARY_REQUEST, "compaction")
        turn = self.answer(_SUMMARY)
        self.items = [*kept, _message("user", self.items[-1]["content"][0]["text"])]
        return turn

    def _turn(self, text_size: int, *calls: Item) -> Turn:
        """Asks for as many tokens as the scripted answer has, and puts that answer in the history."""
        reasoning, text = self.texts.prose(REASONING_CHARACTERS), self.texts.prose(text_size)
        size = len(reasoning) + len(text) + sum(len(call["arguments"]) for call in calls)
        request = {
            "input": list(self.items),
            "tools": [_tool(name, self.texts.descriptions[name]) for name in self.tools],
            "max_output_tokens": math.ceil(size / _CHARACTERS_PER_TOKEN),
        }
        content = [{"type": "reasoning_text", "text": reasoning}]
        self.items += [{"type": "reasoning", "summary": [], "content": content}, _message("assistant", text)]
        self.items += calls
        return Turn(self._cause, request)


def _message(role: str, text: str) -> Item:
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def _tool(name: str, description: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"input": {"type": "string"}}}
    return {
        "type": "function",
        "name": name,
        "description": description,
        "parameters": schema,
        "strict": False,
    }
