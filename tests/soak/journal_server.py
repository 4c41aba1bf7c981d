"""An MCP server on stdio whose tool adds its task to the file JOURNAL. It is bare, so it starts at once."""

import json
import sys
import time
from pathlib import Path

_SCHEMA = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}


def _outcome(request, journal):
    if request["method"] == "initialize":
        about = {"name": "journal", "version": "1"}
        return {
            "result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        }
    if request["method"] == "tools/list":
        return {"result": {"tools": [{"name": "note", "inputSchema": _SCHEMA}]}}
    if request["method"] != "tools/call":
        return {"error": {"code": -32601, "message": "Unknown method."}}
    task = request["params"]["arguments"]["task"]
    with journal.open("a") as file:
        file.write(f"{task}\n")
    time.sleep(0.03)  # so that faults fall between a run and its result
    return {"result": {"content": [{"type": "text", "text": f"Noted {task}."}]}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            outcome = _outcome(request, Path(sys.argv[1]))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
