"""Tokenizes the prompt of a plain completion, and arranges a fill-in-the-middle (FIM) prompt."""

import enum
import re
from array import array

from trunkline_inference.core.long_texts import tokens_of
from trunkline_inference.core.tokenizer import Tokenizer
from trunkline_inference.prompt.message_openers import one_of
from trunkline_protos.conversation_pb2 import Completion
from trunkline_runtime.errors import InvalidRequest


class _Text(enum.Enum):
    PREFIX = enum.auto()
    SUFFIX = enum.auto()


# A model's layout is the first whose markers its vocabulary has.
_LAYOUTS: tuple[tuple[str | _Text, ...], ...] = (
    # Qwen, Granite 4 and CodeGemma
    ("<|fim_prefix|>", _Text.PREFIX, "<|fim_suffix|>", _Text.SUFFIX, "<|fim_middle|>"),
    # StarCoder and Granite Code
    ("<fim_prefix>", _Text.PREFIX, "<fim_suffix>", _Text.SUFFIX, "<fim_middle>"),
    # DeepSeek
    (
        "<\uff5cfim▁begin\uff5c>",
        _Text.PREFIX,
        "<\uff5cfim▁hole\uff5c>",
        _Text.SUFFIX,
        "<\uff5cfim▁end\uff5c>",
    ),
    # GLM
    ("<|code_prefix|>", _Text.PREFIX, "<|code_suffix|>", _Text.SUFFIX, "<|code_middle|>"),
    # Codestral
    ("[SUFFIX]", _Text.SUFFIX, "[PREFIX]", _Text.PREFIX),
)
# These end a file in training data. A chat model's files seldom list them among its end tokens.
_FILE_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<fim_pad>", "<file_sep>"),
)
# Typing at the cursor may change this many of the tokens before it.
_UNSETTLED_TOKENS = 4


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        self._markers = markers = vocabulary.markers
        self._marker_pattern = re.compile(f"({one_of(markers)})")
        self._bos = markers.get(vocabulary.bos_text) if vocabulary.adds_bos else None
        self._layout = next(
            (each for each in _LAYOUTS if all(part in markers for part in each if isinstance(part, str))), ()
        )
        after_prefix = self._layout[self._layout.index(_Text.PREFIX) + 1 :] if self._layout else ()
        self._cursor = markers[str(after_prefix[0])] if after_prefix else None
        ends = (part for part in (*self._layout, *_FILE_ENDS) if isinstance(part, str) and part in markers)
        self.end_tokens = vocabulary.end_tokens | {markers[end] for end in ends}

    def encode(self, completion: Completion) -> "array[int]":
        """Raises InvalidRequest for a prompt that the model cannot take."""
        tokens = array("i")
        if given := completion.prompt.tokens:
            if max(given) >= len(self._tokenizer.vocabulary.pieces):
                raise InvalidRequest(f"The model has no token {max(given)}.")
            tokens.extend(given)
            return tokens
        for part in self._parts(completion):
            tokens.extend(tokens_of(self._tokenizer, part) if isinstance(part, str) else [part])
        if self._bos is not None and self._bos not in tokens[:1]:
            tokens.insert(0, self._bos)
        if not tokens:
            raise InvalidRequest("The `prompt` is empty.")
        return tokens

    def stable_length(self, tokens: "array[int]") -> int:
        """How many of the tokens the next keystroke's prompt is likely to start with."""
        cursor = tokens.index(self._cursor) if self._cursor is not None and self._cursor in tokens else None
        return max((len(tokens) if cursor is None else cursor) - _UNSETTLED_TOKENS, 0)

    def _parts(self, completion: Completion) -> list[str | int]:
        """The prompt's plain texts and markers."""
        prompt, markers = completion.prompt.text, self._markers
        if not completion.HasField("suffix"):
            # Editors such as Zed and Continue write the FIM markers themselves.
            parts = self._marker_pattern.split(prompt)
            return [markers[part] if index % 2 else part for index, part in enumerate(parts)]
        if self._layout:
            texts = {_Text.PREFIX: prompt, _Text.SUFFIX: completion.suffix}
            return [markers[part] if isinstance(part, str) else texts[part] for part in self._layout]
        if completion.suffix:
            raise InvalidRequest(
                "This model has no tokens for fill-in-the-middle. Leave out `suffix`, or choose a code model."
            )
        return [prompt]
