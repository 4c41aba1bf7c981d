"""Runs schemathesis on an edge.

For a long run on real processes: `python -m tests.edge.api_docs.fuzzing SECONDS`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.edge.scripted_worker import MODEL
from tests.end_to_end.stack import scripted_stack
from trunkline_edge.api_docs.description import description
from trunkline_edge.api_docs.operations import EXAMPLE_MODEL

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# A model that does not make the call that a request demands is a 502. A crash is a 500 or a 503.
SETTINGS = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", 502]\n'
# The structs take any string here. A random one would be refused before it reached the code behind it.
TYPES = {
    "Item": "message function_call function_call_output custom_tool_call custom_tool_call_output reasoning "
    "tool_search_call tool_search_output agent_message compaction compaction_trigger additional_tools "
    "item_reference web_search_call mcp_call mcp_list_tools mcp_approval_request mcp_approval_response",
    "responses.Tool": "function custom namespace tool_search web_search",
    "responses.ToolChoice": "function custom allowed_tools mcp web_search",
    "chat.Part": "text image_url refusal",
    "chat.Tool": "function custom",
    "chat.ToolChoice": "function custom allowed_tools mcp",
    "Block": "text image thinking redacted_thinking tool_use tool_result tool_reference document",
    "Source": "base64 url text",
    "Thinking": "enabled disabled adaptive",
}
# The field that each request type cannot do without.
HISTORIES = {
    "responses.Request": "input",
    "chat.Request": "messages",
    "messages.Request": "messages",
    "CompletionRequest": "prompt",
    "EmbeddingRequest": "input",
}


def steered_description():
    """The real description, narrowed so that most requests get past the first checks."""
    document = json.loads(description().replace(f'"{EXAMPLE_MODEL}"'.encode(), f'"{MODEL}"'.encode()))
    schemas = document["components"]["schemas"]
    # No request may lead to another server.
    del schemas["McpEntry"]["properties"]["server_url"]
    for name, words in TYPES.items():
        schemas[name]["properties"]["type"] = {"enum": ["", *words.split()]}
    for name in ("Item", "chat.Message"):
        schemas[name]["properties"]["role"] = {"enum": ["user", "assistant", "developer", "tool"]}
    for schema, history in HISTORIES.items():
        request = schemas[schema]
        kept = {name: each for name, each in request["properties"].items() if not each.get("deprecated")}
        kept.pop("previous_response_id", None)
        request |= {"properties": kept | {"model": {"const": MODEL}}, "required": ["model", history]}
    return document


def fuzz(url, *options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "openapi.json").write_text(json.dumps(steered_description()))
        Path(folder, "schemathesis.toml").write_text(SETTINGS)
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", f"--url={url}"]
        command += [f"--checks={CHECKS}", "--suppress-health-check=all", "--max-redirects=0", *options]
        # It has no telemetry, and writes no report unless it is asked to.
        environment = {"PATH": os.environ["PATH"], "HOME": folder, "COLUMNS": "200"}
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def main(seconds, *options):
    with scripted_stack("json_calls", context=4096) as stack:
        stack.will_say(*[["Hello.", "{}"]] * 1000)
        result = fuzz(stack.url, f"--max-time={seconds}", "--continue-on-failure", *options)
        print(result.stdout, result.stderr)
        # A crash in a stream that has begun shows only in a log.
        logs = "".join(path.read_text() for path in stack.folder.glob("*.log"))
    return result.returncode or "Traceback" in logs


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
