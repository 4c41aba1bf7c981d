"""What is known of each vendor and its models, as one table. The rest is learned from lists and errors."""

import fnmatch
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import urlsplit

from trunkline_runtime.config import UpstreamConfig

_Chat = Literal["chat/completions", "responses", "v1/messages", "api/chat"]
Endpoint = Literal[_Chat, "completions", "infill", "api/generate", "embeddings"]
# The servers that no host name gives away. Copilot is configured, and the others' model lists tell.
Server = Literal["", "copilot", "llama.cpp", "ollama", "lm studio"]

_CLAUDE = ("claude-*", "*[./]claude-*")
_OPENAI_SAMPLING = (
    "temperature",
    "top_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "stop",
    "top_logprobs",
)


@dataclass(frozen=True)
class Vendor:
    """A row of the table. It applies where its `server`, `hosts` and `models` all fit, if it has them."""

    server: Server = ""
    # These two hold patterns. Models are matched in lower case.
    hosts: tuple[str, ...] = ()
    models: tuple[str, ...] = ()

    # The endpoint that is used whatever the upstream's `kind`.
    endpoint: Endpoint | None = None
    # The endpoint for a request that has tools, where `chat` is configured.
    tools_endpoint: Endpoint | None = None
    # The sampling settings that its Chat Completions honours, and its own names for them.
    chat_sampling: tuple[str, ...] = (*_OPENAI_SAMPLING, "top_k", "min_p", "repetition_penalty")
    chat_renamings: tuple[tuple[str, str], ...] = ()
    # It reads `max_completion_tokens` in place of `max_tokens`.
    completion_tokens: bool = False
    least_top_logprobs: int = 0
    takes_named_choice: bool = True
    completion_endpoint: Endpoint = "completions"
    # Where a completion with a `suffix` goes. llama.cpp's /completions drops that without a word.
    infill_endpoint: Endpoint = "completions"
    takes_pdfs: bool = False
    # It takes earlier reasoning as plain text, without the state that it sealed.
    takes_plain_reasoning: bool = True
    # The thinking that its Messages shows is a summary.
    summarizes_reasoning: bool = False
    # Its Messages loads a found tool at the search's result, which leaves the cached prefix alone.
    defers_tools: bool = False
    # The field of its cache marks on Chat Completions, if it caches only at marks.
    chat_cache_mark: str = ""
    # Every assistant message needs `reasoning_content`, if only an empty one.
    needs_reasoning: bool = False
    max_tools: int | None = None
    # It refuses a history with calls unless some tool is declared, and agents compact without any.
    needs_a_tool: bool = False
    # A tool's schema may have a list of types.
    takes_union_types: bool = True
    # Its tools' schemas must keep to Anthropic's rules, in any API.
    is_claude: bool = False
    # Patterns for a refusal's status and words, each with the cause that it points to. The first fit counts.
    causes: tuple[tuple[str, str], ...] = ()


_SIGN_IN = "Run `gh auth login`, then `trunkline login copilot`."
_COPILOT_CAUSES = (
    (r"personal access token", f"Copilot takes no personal access token. {_SIGN_IN}"),
    (r"^401", f"The token is expired or revoked. {_SIGN_IN}"),
    (r"^40[03].*not licensed", "The token's account has no Copilot plan."),
    (
        r"^400.*(integrat(or|ion)|model_not_supported)|^403",
        "GitHub decides which models each plan, organisation and app may use, and keeps some for its own "
        "products. Trunkline does not pose as one. Check the plan in Copilot's settings on GitHub.",
    ),
)

# Every row that applies counts, and a later one wins.
VENDORS = (
    Vendor(models=("gpt-[5-9]*", "o[0-9]*"), completion_tokens=True),
    Vendor(
        models=_CLAUDE,
        is_claude=True,
        summarizes_reasoning=True,
        defers_tools=True,
        chat_cache_mark="cache_control",
    ),
    Vendor("copilot", models=_CLAUDE, chat_cache_mark="copilot_cache_control"),
    Vendor(hosts=("api.openai.com",), takes_pdfs=True),
    # At /chat/completions these take tools only with their reasoning off.
    Vendor(hosts=("api.openai.com",), models=("gpt-5.[4-9]*", "gpt-[6-9]*"), tools_endpoint="responses"),
    Vendor(hosts=("api.openai.com", "api.groq.com"), max_tools=128),
    Vendor(hosts=("api.x.ai",), max_tools=200),
    Vendor(hosts=("api.deepseek.com",), needs_reasoning=True),
    Vendor(hosts=("generativelanguage.googleapis.com",), takes_union_types=False),
    Vendor(
        "copilot",
        chat_sampling=_OPENAI_SAMPLING,
        takes_plain_reasoning=False,
        needs_a_tool=True,
        causes=_COPILOT_CAUSES,
    ),
    Vendor("copilot", models=("gpt-*", "o[0-9]*"), max_tools=128),
    Vendor("copilot", models=("grok-*",), max_tools=200),
    Vendor("copilot", models=("gemini-*",), takes_union_types=False),
    # It reads a named tool choice as "auto", and with `top_logprobs: 0` it sends no logprobs.
    Vendor(
        "llama.cpp",
        chat_renamings=(("repetition_penalty", "repeat_penalty"),),
        least_top_logprobs=1,
        infill_endpoint="infill",
        takes_named_choice=False,
    ),
    Vendor("ollama", endpoint="api/chat", completion_endpoint="api/generate", infill_endpoint="api/generate"),
)


def vendor_of(config: UpstreamConfig, listed_server: Server, model: str) -> Vendor:
    """Merges the rows that apply to one model of an upstream."""
    server: Server = "copilot" if config.kind == "copilot" else listed_server
    return _merged(server, config.base_url or "", model.lower())


@functools.lru_cache(1024)
def _merged(server: Server, base_url: str, model: str) -> Vendor:
    host, usual = urlsplit(base_url).hostname or "", vars(Vendor())
    merged = Vendor(server)
    for row in VENDORS:
        if row.server in ("", server) and _fits(host, row.hosts) and _fits(model, row.models):
            merged = replace(merged, **{key: own for key, own in vars(row).items() if own != usual[key]})
    return merged


def _fits(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
