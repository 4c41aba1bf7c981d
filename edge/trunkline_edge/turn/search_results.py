"""Finds the pages in a search server's answer, which is JSON or paragraphs of text."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from trunkline_edge.core.web_search import Source

_URL = r"https?://[^\s<>\"]+"
_LABELLED_URL = re.compile(rf"^[ \t*-]{{0,8}}(?:url|link|source)\**:\**[ \t]*({_URL})", re.I | re.M)
_TITLE = re.compile(r"^[ \t*-]{0,8}title\**:\**[ \t]*(.+)", re.I | re.M)
_ANY_URL = re.compile(_URL)
_MAX_TITLE_CHARACTERS = 300


def sources_in(texts: Sequence[str]) -> list[Source]:
    return [source for text in texts for source in _sources(text)]


def _sources(text: str) -> list[Source]:
    with contextlib.suppress(ValueError, RecursionError):
        return list(_in_json(msgspec.json.decode(text)))
    return [source for paragraph in re.split(r"\n\r?\n", text) if (source := _in_paragraph(paragraph))]


def _in_json(value: Any) -> Iterator[Source]:
    """Each object with a `url` or a `link` is a page."""
    if isinstance(value, dict) and isinstance(url := value.get("url") or value.get("link"), str):
        if _ANY_URL.fullmatch(url):
            # Its lists and objects may describe other pages.
            own = {name: each for name, each in value.items() if not isinstance(each, dict | list)}
            yield _source(url, str(value.get("title") or ""), msgspec.json.encode(own).decode())
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _in_json(inner)


def _in_paragraph(paragraph: str) -> Source | None:
    """A paragraph is a page if it has one address on a `URL:` line, or else one address in all."""
    urls = set(_LABELLED_URL.findall(paragraph)) or {
        url.rstrip(").,]") for url in _ANY_URL.findall(paragraph)
    }
    if len(urls) != 1:
        return None
    text, title = paragraph.strip(), _TITLE.search(paragraph)
    return _source(urls.pop(), title[1] if title else text.partition("\n")[0], text)


def _source(url: str, title: str, text: str) -> Source:
    return Source(url, " ".join(title[:_MAX_TITLE_CHARACTERS].split()) or url, text)
