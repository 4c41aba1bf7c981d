"""Finds the tokens that a conversation's next prompt is known to start with.

Only the template knows how it lays out, or rewrites, a history that goes on. So a few possible continuations
are rendered, and their tokens are compared.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trunkline_inference.core.backend import TokenMask
from trunkline_inference.kv_cache.prefix import before_image, common_length
from trunkline_inference.prompt.encoder import EncodedPrompt
from trunkline_inference.prompt.message_openers import ASSISTANT
from trunkline_inference.prompt.messages import is_models
from trunkline_protos.conversation_pb2 import (
    ROLE_SYSTEM,
    ROLE_USER,
    Conversation,
    Item,
    Message,
    Part,
    Role,
    ToolResult,
)

# These two start with different tokens in any vocabulary.
_TEXTS = ("a", "1")


@dataclass(frozen=True)
class KnownPrefix:
    prompt: EncodedPrompt  # one of those that start with it
    length: int
    # Where else than at a user message the next prompt may diverge.
    branch_points: Sequence[int] = ()
    awaits_result: bool = False

    @property
    def last_turn_start(self) -> int:
        """Where the model's last turn starts, or the length if it has had none."""
        starts = (start for start, kind in self.prompt.messages if kind == ASSISTANT and start < self.length)
        return max(starts, default=self.length)


class NoOutput:
    """The `OutputState` of a sequence that decodes nothing."""

    def accept(self, token: int) -> bool:
        return False

    def propose_drafts(self, after: Sequence[int] = ()) -> Iterator[tuple[int, float]]:
        return iter(())

    def masks(self, draft: Sequence[int]) -> list[TokenMask | None]:
        return [None] * (len(draft) + 1)


class Continuations:
    """The ways in which one conversation can go on."""

    def __init__(self, conversation: Conversation, encode: Callable[[Conversation], EncodedPrompt]) -> None:
        self._conversation = conversation
        self._encode = encode

    def to_warm(self, own: EncodedPrompt) -> KnownPrefix:
        """What a longer conversation would share with a prefill-only request, whose prompt is `own`."""
        last = self._conversation.items[-1] if self._conversation.items else Item()
        if last.HasField("result") or (last.HasField("message") and last.message.role == ROLE_USER):
            asked = self._followed_by(_message(ROLE_USER, _TEXTS[0]))
            return KnownPrefix(own, own.stable_length, [_shared_length(own, asked)])
        return self._before_user_message()

    def after_turn(self) -> list[KnownPrefix]:
        """The prefixes that may follow the model's turn, the likeliest first.

        After calls come their results. A user message may follow those, as a compaction's request does.
        """
        turn = itertools.takewhile(is_models, reversed(self._conversation.items))
        if not (call_ids := [item.call.call_id for item in turn if item.HasField("call")]):
            return [self._before_user_message()]

        def before_results(*later: Item) -> tuple[EncodedPrompt, int]:
            first, second = (self._followed_by(*_results(call_ids, text), *later) for text in _TEXTS)
            return first, _shared_length(first, second)

        answered = KnownPrefix(*before_results(), awaits_result=True)
        rewritten = KnownPrefix(*before_results(_message(ROLE_USER, _TEXTS[0])))
        is_same = _shared_length(answered.prompt, rewritten.prompt) >= rewritten.length
        return [answered] if is_same else [answered, rewritten]

    def _before_user_message(self) -> KnownPrefix:
        asked, other = (self._followed_by(_message(ROLE_USER, text)) for text in _TEXTS)
        shared = functools.partial(_shared_length, asked)
        told = self._followed_by(_message(ROLE_SYSTEM, _TEXTS[1]))
        return KnownPrefix(asked, shared(other), [shared(told)])

    def _followed_by(self, *items: Item) -> EncodedPrompt:
        longer = Conversation()
        longer.CopyFrom(self._conversation)
        longer.items.extend(items)
        return self._encode(longer)


def _message(role: "Role.ValueType", text: str) -> Item:
    return Item(message=Message(role=role, parts=[Part(text=text)]))


def _results(call_ids: Sequence[str], text: str) -> list[Item]:
    return [Item(result=ToolResult(call_id=call_id, parts=[Part(text=text)])) for call_id in call_ids]


def _shared_length(first: EncodedPrompt, second: EncodedPrompt) -> int:
    # The last token that both have may merge with some other text.
    length = max(common_length(first.tokens, second.tokens, len(first.tokens)) - 1, 0)
    return before_image(first.tokens, length)
