"""Tokenizes a rendered prompt so that it extends the tokens that are already in the KV cache.

Tokenizing sampled text need not give the sampled tokens back, and a chat template may format a tool call
differently from the model. So each turn's sampled tokens are remembered, and are used again when the client
sends that turn back with the same content.
"""

import bisect
import hashlib
import itertools
import re
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import cachetools

from trunkline_inference.core.long_texts import tokens_of
from trunkline_inference.core.token_cache import MAX_CACHED_TOKENS, TokenCache, entry_size
from trunkline_inference.core.tokenizer import Tokenizer
from trunkline_inference.prompt.image_marks import EDGE, MARK
from trunkline_inference.prompt.meaning import Meaning
from trunkline_inference.prompt.message_openers import ASSISTANT, RESULT, SYSTEM, USER, one_of
from trunkline_inference.prompt.rendering import ChatFormat, Prompt
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_runtime.prefix_memo import PrefixMemo

_TURNS_PER_PROMPT = 16  # agents may send the same prompt, and get different turns

# The tokens of each image, keyed by the hash in its mark.
ImageTokens = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: "array[int]"
    # The number of tokens before the generation prompt. The next request starts with them too.
    stable_length: int
    digest: bytes
    # It identifies the conversation, and is the same on every turn.
    conversation_id: int
    # The start token (or one just before it) and kind of each message, except leading system messages.
    messages: Sequence[tuple[int, str]] = ()

    @property
    def user_starts(self) -> list[int]:
        return [start for start, kind in self.messages if kind == USER]

    @property
    def opening_length(self) -> int:
        """The number of tokens before the model's first turn."""
        return next((start for start, kind in self.messages if kind == ASSISTANT), len(self.tokens))

    def locate(self, token_index: int) -> str:
        """Names the message that holds this token, without quoting any of the prompt."""
        number = bisect.bisect_right(self.messages, token_index, key=lambda message: message[0])
        return f"message {number} ({self.messages[number - 1][1]})" if number else "the tools or instructions"


@dataclass
class _SampledTurn:
    tokens: "array[int]"
    # The template's rendering of this turn, once it is known to have the same content.
    rendered: str | None = None


@dataclass
class _EncodingState:
    """How far a prompt's text has been hashed and encoded."""

    digest: "hashlib._Hash"
    hashed: int = 0
    encoded: int = 0
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    messages: list[tuple[int, str]] = field(default_factory=list)

    def digest_to(self, text: str, end: int) -> bytes:
        self.digest.update(text[self.hashed : end].encode(errors="surrogatepass"))
        self.hashed = end
        return self.digest.digest()

    def copy(self) -> "_EncodingState":
        return _EncodingState(self.digest.copy(), self.hashed, self.encoded, self.tokens[:], self.messages[:])


def _numbered_words(text: str) -> set[str]:
    """Returns the words that contain a digit, which include tool-call ids."""
    return {word for word in re.findall(r"[\w-]+", text, re.ASCII) if any(map(str.isdigit, word))}


class PromptEncoder:
    """Tokenizes prompts incrementally, and reuses the sampled tokens of earlier turns. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self._format = chat_format
        self._openers = chat_format.template.message_openers
        self._vocabulary = vocabulary = tokenizer.vocabulary
        self._marker = re.compile(f"({one_of(vocabulary.markers)})")
        ends = (text for text, token in vocabulary.markers.items() if token in vocabulary.end_tokens)
        self._turn_end = re.compile(one_of(ends))
        self._lock = threading.Lock()
        self._texts = TokenCache()
        # It gets the tenant and the digests of a prompt's turns, and may `remember` turns from elsewhere.
        self.recall: Callable[[str, Iterable[bytes]], None] = lambda tenant, digests: None
        # The state at each conversation's last two turns, since the next request extends or retries a turn.
        self._histories: PrefixMemo[str, _EncodingState] = PrefixMemo()
        self._turns: cachetools.LRUCache[bytes, tuple[_SampledTurn, ...]] = cachetools.LRUCache(
            MAX_CACHED_TOKENS, lambda turns: entry_size(sum(len(turn.tokens) for turn in turns))
        )

    def encode(
        self,
        tenant: str,
        prompt: Prompt,
        tools: ToolLookup,
        images: ImageTokens | None = None,
        *,
        is_probe: bool = False,
    ) -> EncodedPrompt:
        """No request will extend a probe, so it takes no place among the cached histories."""
        text, images = prompt.text, images or {}
        if self._vocabulary.adds_bos and not text.startswith(self._vocabulary.bos_text):
            text = self._vocabulary.bos_text + text
        headers = [prompt.header, *self._openers.turn_starts]
        first_turn = re.search(one_of([*headers, *self._openers.openings(ASSISTANT)]), text)
        fresh = _EncodingState(hashlib.sha256(hashlib.sha256(tenant.encode()).digest()))
        conversation = fresh.digest_to(text, first_turn.start() if first_turn else 0)
        progress = (self._histories.find(conversation, text) or fresh).copy()
        turn_starts = list(re.compile(one_of(headers)).finditer(text, progress.encoded))
        self.recall(tenant, self._turn_digests(progress, text, turn_starts))
        resumable: list[tuple[str, _EncodingState]] = []
        for header in turn_starts:
            if header.start() < progress.encoded:
                continue
            if header in turn_starts[-2:] and (cut := self._marker.match(text, header.start())):
                self._advance(progress, tenant, text, cut.start(), images)
                progress.digest_to(text, cut.start())
                resumable.append((text[: cut.end()], progress.copy()))
            so_far = progress.digest_to(text, header.end())
            with self._lock:
                turns = self._turns.get(so_far, ())
            end = self._turn_end.search(text, header.end()) if turns else None
            if end and (
                turn := self._find_sampled_turn(turns, text[header.end() : end.start()], prompt, tools)
            ):
                self._advance(progress, tenant, text, header.end(), images)
                progress.tokens += turn.tokens
                progress.encoded = end.start()
        # The longer prefix goes first, since keeping it evicts the prefixes that it extends.
        for prefix, kept in () if is_probe else reversed(resumable):
            self._histories.keep(conversation, prefix, kept)
        self._advance(progress, tenant, text, len(text), images)
        header_tokens = sum(map(len, self._pieces(tenant, self._marker.split(prompt.header), images)))
        return EncodedPrompt(
            progress.tokens,
            len(progress.tokens) - max(header_tokens, 1),
            progress.digest_to(text, len(text)),
            int.from_bytes(conversation[:7]),
            progress.messages,
        )

    def remember(self, prompt: EncodedPrompt, output: Sequence[int]) -> None:
        """Remembers a finished turn's sampled tokens. `output` excludes the end token."""
        with self._lock:
            earlier = self._turns.get(prompt.digest, ())
            self._turns[prompt.digest] = (_SampledTurn(array("i", output)), *earlier[: _TURNS_PER_PROMPT - 1])

    def digest_of_answer(self, prompt: EncodedPrompt, output: Sequence[int]) -> bytes:
        written = b"".join(self._vocabulary.pieces[token] for token in output)
        return self._with_words(prompt.digest, written.decode(errors="replace"))

    def _turn_digests(
        self, progress: _EncodingState, text: str, headers: Sequence[re.Match[str]]
    ) -> Iterator[bytes]:
        """Yields the digest of each turn's prompt, and then that of its answer."""
        hashed = _EncodingState(progress.digest.copy(), progress.hashed)
        for header, following in itertools.zip_longest(headers, headers[1:]):
            yield (digest := hashed.digest_to(text, header.end()))
            if end := self._turn_end.search(
                text, header.end(), following.start() if following else len(text)
            ):
                yield self._with_words(digest, self._format.literal.reveal(text[header.end() : end.start()]))

    def _with_words(self, digest: bytes, answer: str) -> bytes:
        """Extends a digest by an answer's set of words, which a template's layout leaves as it is."""
        words = sorted(set(re.findall(r"\w+", self._marker.sub(" ", answer))))
        return hashlib.sha256(digest + " ".join(words).encode()).digest()

    def _find_sampled_turn(
        self, turns: Sequence[_SampledTurn], rendered: str, prompt: Prompt, tools: ToolLookup
    ) -> _SampledTurn | None:
        """Returns the remembered turn that has the same content as `rendered`, if there is one."""
        if known := next((turn for turn in turns if turn.rendered == rendered), None):
            return known

        def meaning(turn: bytes) -> Meaning:
            return Meaning.of(turn, self._format.parser(prompt, tools), tools)

        returned = meaning(self._format.literal.reveal(rendered).encode())
        # Sampled tokens are reused only if they hold the call ids that the tool results refer to.
        ids = _numbered_words(rendered) if self._format.template.quirks.pairs_by_id else set()
        for turn in turns:
            written = b"".join(self._vocabulary.pieces[token] for token in turn.tokens)
            if meaning(written) == returned and ids <= _numbered_words(written.decode(errors="replace")):
                turn.rendered = rendered
                return turn
        return None

    def _advance(
        self, progress: _EncodingState, tenant: str, text: str, end: int, images: ImageTokens
    ) -> None:
        """Tokenizes the text up to `end`, and records where its messages start."""
        segment = text[progress.encoded : end]
        parts = self._marker.split(segment)
        pieces = self._pieces(tenant, parts, images)
        text_starts = [0, *itertools.accumulate(map(len, parts))]
        token_starts = list(itertools.accumulate(map(len, pieces), initial=len(progress.tokens)))
        for position, kind in self._openers.within(segment):
            # No result comes first, but the block of tools may open as one does.
            if progress.messages or kind not in (SYSTEM, RESULT):
                progress.messages.append((token_starts[bisect.bisect_right(text_starts, position) - 1], kind))
        for piece in pieces:
            progress.tokens.extend(piece)
        progress.encoded = end

    def _pieces(self, tenant: str, parts: Sequence[str], images: ImageTokens) -> list[Sequence[int]]:
        """Tokenizes each part. Plain text and special tokens alternate."""
        return [
            (self._vocabulary.markers[part],) if index % 2 else self._text(tenant, part, images)
            for index, part in enumerate(parts)
        ]

    def _text(self, tenant: str, text: str, images: ImageTokens) -> Sequence[int]:
        if EDGE not in text:
            return self._texts.get(tenant, text, self._encode_plain) if text else ()
        tokens = array("i")
        for index, piece in enumerate(MARK.split(text)):
            # A template that truncates text may leave half an image mark.
            tokens.extend(
                images.get(piece, ()) if index % 2 else self._text(tenant, piece.replace(EDGE, ""), images)
            )
        return tokens

    def _encode_plain(self, text: str) -> Iterator[int]:
        return tokens_of(self._tokenizer, self._format.literal.reveal(text))
