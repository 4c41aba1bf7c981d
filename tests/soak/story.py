"""What the soak's model says, which its clients can work out too.

An answer depends on every task of its conversation, as the worker's cache really holds them.
"""

import hashlib
import json
import re

MODEL = "scripted"
# The model answers at once, calls a tool of the client's, or calls one of the server's and then answers.
KINDS = ("plain", "client", "server")
CLIENT_TOOL = "look"
SERVERS = ("first", "second")
SERVER_TOOL = "note"
ARGUMENTS = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}

_QUESTION = re.compile(r"Task (\w+) is (\w+), on (\w+)\.")


def question(task, kind, server):
    return f"Task {task} is {kind}, on {server}."


def answer(tasks):
    return f"{tasks[-1]} gives {hashlib.sha256(' '.join(tasks).encode()).hexdigest()[:24]}."


def reply(prompt):
    *_, last = found = list(_QUESTION.finditer(prompt))
    task, kind, server = last.groups()
    if kind == "plain" or "<tool_call>" in prompt[last.end() :]:
        return answer([match[1] for match in found])
    name = CLIENT_TOOL if kind == "client" else f"{server}__{SERVER_TOOL}"
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'task': task}})}\n</tool_call>"
