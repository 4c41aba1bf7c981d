"""Turns a rendered prompt into tokens, so that it extends what the model has already read and written.

Sampled tokens need not come back from tokenizing their text, and a template lays a call out in its own way.
So the tokens of each turn are remembered, and stand in for that turn when it returns with the same meaning.
"""

import hashlib
import re
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import cachetools

from trunkline_inference.prompt.meaning import Meaning
from trunkline_inference.prompt.rendering import ChatFormat, Prompt
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.token_cache import MAX_CACHED_TOKENS, TokenCache, entry_size
from trunkline_inference.tokenizer import Tokenizer

_TURNS_PER_PROMPT = 16  # agents may send the same prompt, and get different turns


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: "array[int]"
    # The tokens before the header, which the next prompt has too, whatever becomes of this turn.
    stable_length: int
    digest: bytes
    # The same on every turn of a conversation.
    conversation_id: int


@dataclass
class _Turn:
    tokens: "array[int]"
    # The template's text for this turn, once it is known to mean the same.
    rendered: str | None = None


def _one_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _places(part: str, text: str) -> Iterator[int]:
    position = text.find(part) if part else -1
    while position >= 0:
        yield position
        position = text.find(part, position + len(part))


class PromptEncoder:
    """Safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self._format = chat_format
        self._vocabulary = vocabulary = tokenizer.vocabulary
        self._marker = re.compile(f"({_one_of(vocabulary.markers)})")
        ends = (text for text, token in vocabulary.markers.items() if token in vocabulary.end_tokens)
        self._turn_end = re.compile(_one_of(ends))
        self._lock = threading.Lock()
        self._texts = TokenCache()
        # From one header to the next, by the digest so far. A known history is then not cut up again.
        self._stretches = TokenCache()
        self._turns: cachetools.LRUCache[bytes, tuple[_Turn, ...]] = cachetools.LRUCache(
            MAX_CACHED_TOKENS, lambda turns: entry_size(sum(len(turn.tokens) for turn in turns))
        )

    def encode(self, tenant: str, prompt: Prompt, tools: ToolLookup) -> EncodedPrompt:
        text, tokens = prompt.text, array("i")
        if self._vocabulary.adds_bos and not text.startswith(self._vocabulary.bos_text):
            text = self._vocabulary.bos_text + text
        digest = hashlib.sha256(hashlib.sha256(tenant.encode()).digest())
        encoded = hashed = conversation_id = 0
        header_is_a_cut = self._marker.match(prompt.header) is not None
        for header_start in _places(prompt.header, text):
            start = header_start + len(prompt.header)
            digest.update(text[hashed:start].encode(errors="surrogatepass"))
            hashed = start
            so_far = digest.digest()
            conversation_id = conversation_id or int.from_bytes(so_far[:7])
            if header_is_a_cut and encoded < header_start:
                tokens += self._stretch(tenant, so_far, text, encoded, header_start)
                encoded = header_start
            end = self._turn_end.search(text, start)
            if end and (turn := self._recall(so_far, text[start : end.start()], prompt, tools)):
                tokens += self._encode(tenant, text[encoded:start]) + turn.tokens
                encoded = end.start()
        tokens += self._encode(tenant, text[encoded:])
        stable_length = len(tokens) - max(len(self._encode(tenant, prompt.header)), 1)
        return EncodedPrompt(tokens, stable_length, digest.digest(), conversation_id)

    def remember(self, prompt: EncodedPrompt, output: Sequence[int]) -> None:
        """Keeps a finished turn, given without its end token."""
        with self._lock:
            earlier = self._turns.get(prompt.digest, ())
            self._turns[prompt.digest] = (_Turn(array("i", output)), *earlier[: _TURNS_PER_PROMPT - 1])

    def _recall(self, digest: bytes, rendered: str, prompt: Prompt, tools: ToolLookup) -> _Turn | None:
        with self._lock:
            turns = self._turns.get(digest, ())
        if known := next((turn for turn in turns if turn.rendered == rendered), None):
            return known
        if not turns:
            return None

        def meaning(turn: bytes) -> Meaning:
            return Meaning.of(turn, self._format.parser(prompt, tools), tools)

        returned = meaning(self._format.literal.reveal(rendered).encode())
        for turn in turns:
            if meaning(b"".join(self._vocabulary.pieces[token] for token in turn.tokens)) == returned:
                turn.rendered = rendered
                return turn
        return None

    def _stretch(self, tenant: str, digest: bytes, text: str, start: int, end: int) -> "array[int]":
        return self._stretches.get((digest, start, end), "", lambda _: self._encode(tenant, text[start:end]))

    def _encode(self, tenant: str, text: str) -> "array[int]":
        tokens = array("i")
        for index, part in enumerate(self._marker.split(text)):
            if index % 2:
                tokens.append(self._vocabulary.markers[part])
            elif part:
                tokens += self._texts.get(tenant, part, self._encode_plain)
        return tokens

    def _encode_plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._format.literal.reveal(text))
