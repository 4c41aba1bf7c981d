"""An MCP server on stdio that notes every call in a file. It is bare JSON-RPC, so that it starts at once."""

import json
import sys
import threading
import time
from pathlib import Path

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
SEARCH = {"name": "find", "inputSchema": {"type": "object"}}
TOOLS = [
    {"name": "tally", "inputSchema": COUNT},
    {"name": "write", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": False}},
    {"name": "read", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "meet", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    *({"name": name, "inputSchema": {"type": "object"}} for name in ("picture", "fail", "hang")),
]


def serve(journal, pages=None):
    """With `pages`, it is a search server that always finds that text."""
    lock, meeting = threading.Lock(), threading.Barrier(2, timeout=5)

    def note(entry):
        with lock, journal.open("a") as file:
            print(entry, file=file)

    def answer(request, **fields):
        with lock:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **fields}), flush=True)

    def call(request):
        name = request["params"]["name"]
        time.sleep(0.05 if name in ("write", "tally") else 0)
        note(name)
        content = [{"type": "text", "text": f"{name} {json.dumps(request['params'].get('arguments'))}"}]
        if name == "meet":
            meeting.wait()
        if name == "find":
            note(json.dumps(request["params"]["arguments"]))
            content = [{"type": "text", "text": pages}]
        if name in ("picture", "find"):
            content.append({"type": "image", "mimeType": "image/png", "data": PIXEL})
        if name != "hang":
            answer(request, result={"content": content, "isError": name == "fail"})

    for request in map(json.loads, sys.stdin):
        method = request.get("method")
        if method == "initialize":
            about = {"name": "journal", "version": "1"}
            greeting = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
            answer(request, result=greeting)
        elif method == "tools/list":
            answer(request, result={"tools": TOOLS if pages is None else [SEARCH]})
        elif method == "tools/call":
            threading.Thread(target=call, args=[request], daemon=True).start()
        elif method == "notifications/cancelled":
            note("cancelled")
        elif "id" in request:
            answer(request, error={"code": -32601, "message": "Unknown method."})


if __name__ == "__main__":
    serve(Path(sys.argv[1]), *sys.argv[2:])
