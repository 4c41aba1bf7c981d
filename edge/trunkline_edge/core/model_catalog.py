"""`GET /v1/models`: one body with OpenAI's and Anthropic's list under `data`, and Codex's under `models`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from trunkline_protos.inference_pb2 import DescribeResponse
from trunkline_runtime.model_tasks import chats

# This replaces Codex's own prompt, which alone would fill half of a small context. The patch format is in
# apply_patch's description. `scripts/bench accuracy --set tasks` measures a change to either.
CODING_PROMPT = """\
You are an autonomous coding agent in the user's project. Your tools can read, write and run its files. When \
the user asks for a change, every reply of yours must have a tool call until the change is made or is blocked.

You change code in two steps. First call exec_command to find and read it, as in \
{"cmd": "cat PATH", "workdir": "."}. When you get the tool response with the file's content, do not describe \
it: call apply_patch to change the file. If a call fails, correct it and call again.

Keep changes small, and run the tests if there are any. Follow any AGENTS.md instructions. Never discard the \
user's work or run a destructive command unless asked. When you are done, say briefly and truthfully what \
you did."""

MAX_TOOL_OUTPUT_TOKENS = 10_000
# The reasoning efforts that OpenAI's schema and Codex know.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_REASONING_LEVELS = {
    "none": "Answers without reasoning, if the model can",
    "low": "Reasons briefly, if the model has levels",
    "medium": "Reasons before it answers",
    "high": "Reasons at length, if the model has levels",
}


class CatalogQuery(msgspec.Struct):
    # Makes Codex hide its MCP tools behind a tool search. Codex has no setting of its own for that.
    tool_search: bool = False
    # An extra name to list, which matches an upstream's pattern but may be missing from its model list.
    model: str = ""


def model_entry(name: str, created: int) -> dict[str, Any]:
    created_at = datetime.fromtimestamp(created, UTC).isoformat()
    for_openai = {"id": name, "object": "model", "created": created, "owned_by": "trunkline"}
    return for_openai | {"type": "model", "display_name": name, "created_at": created_at}


def model_list(models: Sequence[DescribeResponse], created: int, query: CatalogQuery) -> dict[str, Any]:
    return {
        "object": "list",
        "has_more": False,
        "data": [model_entry(model.model, created) for model in models],
        "models": [
            _codex_entry(model, priority) | {"supports_search_tool": query.tool_search or model.limits_tools}
            for priority, model in enumerate(filter(chats, models))
        ],
    }


def _codex_entry(model: DescribeResponse, priority: int) -> dict[str, Any]:
    """One model in Codex's catalog. A missing key or an unknown value makes Codex drop the whole catalog."""
    tool_output_tokens = min(MAX_TOOL_OUTPUT_TOKENS, model.context // 8)
    efforts = model.efforts or (_REASONING_LEVELS if model.reasons else ())
    levels = {
        effort: _REASONING_LEVELS.get(effort, effort.capitalize()) for effort in efforts if effort in EFFORTS
    }
    return {
        "slug": model.model,
        "display_name": model.model,
        "description": f"{model.engine} on {model.device}",
        "visibility": "list",
        "priority": priority,
        "supported_in_api": True,
        "base_instructions": model.instructions or CODING_PROMPT,
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "experimental_supported_tools": [],
        "supports_parallel_tool_calls": True,
        "supported_reasoning_levels": [{"effort": key, "description": text} for key, text in levels.items()],
        "supports_reasoning_summaries": model.reasons,
        "supports_reasoning_summary_parameter": model.reasons,
        "support_verbosity": False,
        "input_modalities": ["text", "image"] if model.sees else ["text"],
        "context_window": model.context,
        "truncation_policy": {"mode": "tokens", "limit": tool_output_tokens},
        # Codex's own 90% would leave a small context no room for one more tool output and the summary.
        "auto_compact_token_limit": model.context - 2 * tool_output_tokens,
    }
