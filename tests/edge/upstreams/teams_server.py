"""An MCP server on stdio with one tool, and `argv[1]` idle ones. With no SDK, it starts at once."""

import json
import sys

TOOL = {"name": "ListChats", "inputSchema": {"type": "object", "properties": {"top": {"type": "integer"}}}}
IDLE = [TOOL | {"name": f"idle{n}"} for count in sys.argv[1:] for n in range(int(count))]


def answer(method, params):
    if method == "initialize":
        info = {"name": "teams", "version": "1"}
        return {
            "result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
        }
    if method == "tools/list":
        return {"result": {"tools": [TOOL, *IDLE]}}
    if method == "tools/call":
        return {
            "result": {"content": [{"type": "text", "text": f"{params['arguments']['top']} chat: General"}]}
        }
    return {"error": {"code": -32601, "message": "No such method."}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
