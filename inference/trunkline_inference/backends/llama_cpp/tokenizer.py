"""The GGUF's own tokenizer, changed so that text never encodes to a marker (a template's special token).

llama.cpp finds some added tokens in any text, whatever it is asked, in time quadratic in their number, and
its merges can arrive at others. So text is encoded by a second copy of the vocabulary, in which the markers
have names that no text can spell, and the other added tokens are found here.
"""

import itertools
import os
import re
import string
from collections.abc import Mapping

from gguf import GGUFValueType, Keys, TokenType

from trunkline_inference.backends.llama_cpp.library import Pointer, library
from trunkline_inference.backends.llama_cpp.model import GgufModel
from trunkline_inference.core.tokenizer import Vocabulary, is_marker
from trunkline_runtime.errors import StartupError

# Bits of llama_token_attr.
_UNKNOWN, _UNUSED, _NORMAL, _CONTROL, _USER_DEFINED, _BYTE = (1 << bit for bit in range(6))
_STRIPS_SPACE_AFTER = 1 << 8
_VOCAB_TYPE_BPE = 2
_NOT_UTF8 = b"\xff"
# The only added token of the copy. It opens each text, which is then encoded as it would be behind a marker.
_OPENER = _NOT_UTF8 * 2

# Many BPE vocabularies find words with std::regex, which recurses for each character: a word of 30,000
# overflows the stack. These match what could be one long word of letters, of digits, or of neither.
_MAX_WORD = 4096
_LONG_WORDS = tuple(
    re.compile(f"(?<!{kind}){kind}{{{_MAX_WORD},}}")
    for kind in (r"[A-Za-z\x80-\U0010ffff]", r"[0-9\x80-\U0010ffff]", "[^A-Za-z0-9]")
)


class GgufTokenizer:
    """Encodes text with a private copy of the vocabulary, so it can outlive its model."""

    def __init__(self, model: GgufModel, chat_template: str) -> None:
        self._library = library()
        c = self._library.c
        attributes = [c.llama_vocab_get_attr(model.vocab, token) for token in range(model.num_tokens)]
        pieces = _pieces(model)
        markers, self._added = _added_tokens(pieces, attributes)
        self._added_pattern = _longest_first(self._added)
        self.vocabulary = Vocabulary(
            pieces=pieces,
            markers=markers,
            end_tokens=frozenset(t for t in range(model.num_tokens) if c.llama_vocab_is_eog(model.vocab, t)),
            bos_text=_text_of(c.llama_vocab_bos(model.vocab), pieces),
            eos_text=_text_of(c.llama_vocab_eos(model.vocab), pieces),
            adds_bos=c.llama_vocab_get_add_bos(model.vocab),
        )
        self._copy = _copy_without(model, {*markers.values(), *self.vocabulary.end_tokens}, attributes)
        self._vocab = c.llama_model_get_vocab(self._copy)
        # Phi's markers swallow the white space behind them. Every text follows one of the template's.
        written = [attributes[token] for text, token in markers.items() if text in chat_template]
        self._strips_start = {bool(attribute & _STRIPS_SPACE_AFTER) for attribute in written} == {True}

    def encode(self, text: str) -> list[int]:
        if self._strips_start:
            text = text.lstrip(string.whitespace)
        tokens = []
        for index, part in enumerate(self._added_pattern.split(text)):
            if index % 2:
                tokens.append(self._added[part])
            elif part:
                for stretch in stretches_of(part, self._vocab):
                    tokens += self._encode_plain(stretch)
        return tokens

    def _encode_plain(self, text: str) -> list[int]:
        ffi = self._library.ffi
        encoded = _OPENER + text.encode(errors="replace")
        # At worst each byte is a space, spelled as the three bytes of U+2581.
        tokens = ffi.new("int32_t[]", 3 * len(encoded))
        count = self._library.c.llama_tokenize(
            self._vocab, encoded, len(encoded), tokens, len(tokens), False, False
        )
        return list(ffi.unpack(tokens + 1, count - 1))


def stretches_of(text: str, vocab: Pointer) -> list[str]:
    """Cuts the text within each word that is too long for that vocabulary's tokenizer."""
    if library().c.llama_vocab_type(vocab) != _VOCAB_TYPE_BPE:
        return [text]
    words = (word for pattern in _LONG_WORDS for word in pattern.finditer(text))
    cuts = {cut for word in words for cut in range(word.start() + _MAX_WORD, word.end(), _MAX_WORD)}
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]


def _pieces(model: GgufModel) -> list[bytes]:
    ffi, to_piece = library().ffi, library().c.llama_token_to_piece
    buffer = ffi.new("char[]", 256)
    pieces = []
    for token in range(model.num_tokens):
        while (size := to_piece(model.vocab, token, buffer, len(buffer), 0, True)) < 0:
            buffer = ffi.new("char[]", -size)
        pieces.append(ffi.unpack(buffer, size))
    return pieces


def _added_tokens(pieces: list[bytes], attributes: list[int]) -> tuple[dict[str, int], dict[str, int]]:
    """By text: the markers, and the other added tokens."""
    markers: dict[str, int] = {}
    others: dict[str, int] = {}
    for token, attribute in enumerate(attributes):
        if attribute & (_CONTROL | _UNKNOWN | _USER_DEFINED) and pieces[token]:
            text = pieces[token].decode(errors="replace")
            (markers if is_marker(text, bool(attribute & (_CONTROL | _UNKNOWN))) else others)[text] = token
    return markers, others


def _longest_first(texts: Mapping[str, int]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def _text_of(token: int, pieces: list[bytes]) -> str:
    return pieces[token].decode(errors="replace") if 0 <= token < len(pieces) else ""


def _copy_without(model: GgufModel, hidden: set[int], attributes: list[int]) -> Pointer:
    """Loads the vocabulary again, with the hidden tokens renamed and `_OPENER` as the one to search for."""
    if not hidden:
        raise StartupError(f"{model.path} has no token that ends a turn. Choose an instruct or chat model.")
    ffi, c = library().ffi, library().c
    texts = [c.llama_vocab_get_text(model.vocab, token) for token in range(model.num_tokens)]
    types = [
        TokenType.NORMAL
        if attribute == _NORMAL
        else TokenType.BYTE
        if attribute == _BYTE
        else TokenType.UNUSED
        for attribute in attributes
    ]
    for token in hidden:
        texts[token], types[token] = ffi.new("char[]", b"%b%d" % (_NOT_UTF8, token)), TokenType.UNUSED
    texts[min(hidden)], types[min(hidden)] = ffi.new("char[]", _OPENER), TokenType.USER_DEFINED

    metadata = c.gguf_init_from_file(os.fsencode(model.path), {"no_alloc": True})
    if not metadata:
        raise StartupError(f"Cannot load {model.path}: {library().failure()}.")
    with ffi.gc(metadata, c.gguf_free):
        c.gguf_set_arr_str(metadata, Keys.Tokenizer.LIST.encode(), texts, len(texts))
        type_array = ffi.new("int32_t[]", types)
        c.gguf_set_arr_data(
            metadata, Keys.Tokenizer.TOKEN_TYPE.encode(), GGUFValueType.INT32, type_array, len(types)
        )
        # For some model names llama.cpp looks up markers by their text.
        c.gguf_remove_key(metadata, Keys.General.NAME.encode())
        params = c.llama_model_default_params()
        params.vocab_only = True
        copy = c.llama_model_init_from_user(metadata, ffi.NULL, ffi.NULL, params)
    if not copy:
        raise StartupError(f"Cannot load the tokenizer of {model.path}: {library().failure()}.")
    return ffi.gc(copy, c.llama_model_free)
