"""A small recorded run, whose model copies from what it has read."""

import json

PATH = "page.py"
TOOL = {"name": "view", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}


def write_recording(path):
    call = {"id": "1", "function": {"name": "view", "arguments": json.dumps({"path": PATH})}}
    messages = [
        {"role": "user", "content": f"Show {PATH}"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "MARGIN = 72"},
        {"role": "assistant", "content": "MARGIN = 72"},
    ]
    path.write_text(json.dumps({"tools": [{"function": TOOL}], "messages": messages}))
    return path
