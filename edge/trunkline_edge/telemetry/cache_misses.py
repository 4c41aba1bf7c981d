"""Judges whether a generation lost time to a miss of the prefix cache, and why."""

from dataclasses import dataclass

from trunkline_edge.core.token_estimate import estimate_tokens
from trunkline_protos.conversation_pb2 import ROLE_ASSISTANT, Conversation, Finish, Item

# A miss is noted from this long if it is a real share of the prompt, and from the second whatever its share.
_NOTICEABLE_SECONDS = 0.25
_LONG_SECONDS = 2
_REAL_SHARE = 0.1
# Upstreams cache no shorter prefix, and their wait for one this short is the network's.
_LEAST_UPSTREAM_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class CacheMiss:
    # The tokens that a warm cache would have had, and their share of the prefill's time.
    tokens: int
    seconds: float
    cause: str


def costly_miss(
    conversation: Conversation, finish: Finish, prefill_seconds: float, is_upstream: bool
) -> CacheMiss | None:
    """What was added since the model's last turn is no miss, since no cache could hold it."""
    usage = finish.usage
    prefilled = usage.input_tokens - usage.cached_tokens
    # A plain completion and an embedding have no items.
    if prefill_seconds < _NOTICEABLE_SECONDS or prefilled <= 0 or not (items := conversation.items):
        return None
    end = next((index + 1 for index in reversed(range(len(items))) if _is_models(items[index])), 0)
    new_share = estimate_tokens(Conversation(items=items[end:])) / estimate_tokens(conversation) if end else 0
    missed = prefilled - round(usage.input_tokens * new_share)
    if is_upstream and missed < _LEAST_UPSTREAM_TOKENS:
        return None
    seconds = prefill_seconds * missed / prefilled
    if seconds < (_NOTICEABLE_SECONDS if missed >= _REAL_SHARE * usage.input_tokens else _LONG_SECONDS):
        return None
    return CacheMiss(missed, seconds, _cause(bool(end), finish.cache_break, is_upstream))


def _is_models(item: Item) -> bool:
    return item.message.role == ROLE_ASSISTANT or item.WhichOneof("kind") in ("call", "reasoning")


def _cause(has_history: bool, cache_break: str, is_upstream: bool) -> str:
    if not has_history:
        differs = f", which differs from the cached ones at {cache_break}" if cache_break else ""
        return f"This is a new conversation{differs}."
    if cache_break:
        return f"The prompt differs from the cached one at {cache_break}."
    if is_upstream:
        return "The upstream did not report the earlier turns as cached."
    return "The earlier turns were not in this worker's cache: they were evicted, or ran elsewhere."
