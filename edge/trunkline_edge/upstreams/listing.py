"""An upstream's own list of models, and what that says about each."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode, urlsplit, urlunsplit

from trunkline_edge.core.model_catalog import EFFORTS
from trunkline_edge.upstreams.access import Access, Authorization
from trunkline_edge.upstreams.failures import BrokenAnswer, Unreachable, UpstreamError
from trunkline_edge.upstreams.transport import Transport, joined_url
from trunkline_edge.upstreams.vendors import Server
from trunkline_runtime.errors import TrunklineError

FRESH_SECONDS = 300
RETRY_SECONDS = 30
# Codex gives up on the model catalog after five seconds.
WAIT_SECONDS = 3

_CONTEXT_PATHS = (
    "capabilities.limits.max_prompt_tokens",  # Copilot, which refuses a prompt long before the window is full
    "capabilities.limits.max_context_window_tokens",
    "max_input_tokens",  # Anthropic
    "max_model_len",  # vLLM, SGLang
    "context_length",  # OpenRouter, Together
    "context_window",  # Groq
    "max_context_length",  # Mistral
    "meta.n_ctx",  # llama.cpp
)
_DATE = re.compile(r"-\d{8}$")
_SERVER_OF_OWNER: dict[str, Server] = {"llamacpp": "llama.cpp", "organization_owner": "lm studio"}
# Gemini lists each name with this prefix, and answers to it with or without.
LISTED_PREFIX = "models/"
_PDF_MARKS = {
    "architecture.input_modalities": "file",  # OpenRouter
    "capabilities.limits.vision.supported_media_types": "application/pdf",  # Copilot
}
# Where among its `capabilities` Anthropic states each optional feature.
_ANTHROPIC_FEATURES = {
    "adaptive_thinking": "thinking.types.adaptive",
    "thinking_budget": "thinking.types.enabled",
    "disabled_thinking": "thinking.types.disabled",
    "output_effort": "effort",
    "strict_tools": "structured_outputs",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFacts:
    """What an upstream's list says about one model. None means that it does not say."""

    context: int | None = None
    max_output_tokens: int | None = None
    sees: bool | None = None
    takes_pdfs: bool = False
    efforts: tuple[str, ...] | None = None
    endpoints: tuple[str, ...] | None = None
    # The optional features that it does not have, by their names in quirks.py.
    lacks: frozenset[str] = frozenset()
    # This is False for a model that the catalog should not offer, such as an embedding model.
    is_usable: bool = True
    # Copilot's policy for it is not enabled.
    is_switched_off: bool = False
    server: Server = ""


def server_root(base_url: str) -> str:
    """Returns the address of a server's own routes, which lie beside `/v1`."""
    parts = urlsplit(base_url)
    return urlunsplit(parts._replace(path=parts.path.rstrip("/").removesuffix("/v1")))


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _count(entry: Any, *paths: str) -> int | None:
    return next((n for path in paths if isinstance(n := _at(entry, path), int) and 0 < n < 2**32), None)


def _words(value: Any) -> tuple[str, ...] | None:
    return tuple(word for word in value if isinstance(word, str)) if isinstance(value, list) else None


def _anthropic_facts(entry: Any) -> ModelFacts:
    def has(path: str) -> Any:
        return _at(entry, f"capabilities.{path}.supported")

    efforts = tuple(effort for effort in EFFORTS if has(f"effort.{effort}"))
    return ModelFacts(
        context=_count(entry, *_CONTEXT_PATHS),
        max_output_tokens=_count(entry, "max_tokens"),
        sees=has("image_input") is not False,
        takes_pdfs=has("pdf_input") is True,
        # A model that thinks and takes no effort is given a budget for any.
        efforts=efforts or (None if has("thinking") else ()),
        lacks=frozenset(name for name, path in _ANTHROPIC_FEATURES.items() if has(path) is False),
        is_usable=_at(entry, "lifecycle") != "retired",
    )


def _facts(entry: Any, has_picker: bool) -> ModelFacts:
    if isinstance(_at(entry, "capabilities.thinking"), dict):
        return _anthropic_facts(entry)
    sees, efforts = None, None
    is_switched_off = _at(entry, "policy.state") in ("disabled", "unconfigured")
    is_hidden = has_picker and _at(entry, "model_picker_enabled") is False
    if isinstance(supports := _at(entry, "capabilities.supports"), dict):
        sees, efforts = bool(supports.get("vision")), _words(supports.get("reasoning_effort")) or ()
    elif modalities := _words(_at(entry, "architecture.input_modalities")):
        sees = "image" in modalities
    return ModelFacts(
        context=_count(entry, *_CONTEXT_PATHS),
        max_output_tokens=_count(
            entry, "capabilities.limits.max_output_tokens", "top_provider.max_completion_tokens"
        ),
        sees=sees,
        takes_pdfs=any(word in (_words(_at(entry, path)) or ()) for path, word in _PDF_MARKS.items()),
        efforts=efforts,
        endpoints=_words(_at(entry, "supported_endpoints")) or None,
        is_usable=_at(entry, "capabilities.type") in (None, "chat") and not (is_switched_off or is_hidden),
        is_switched_off=is_switched_off,
        server=_SERVER_OF_OWNER.get(str(_at(entry, "owned_by")), ""),
    )


def _models(entries: Mapping[str, Any]) -> dict[str, ModelFacts]:
    # For some of Copilot's plans, no model is marked for its picker.
    has_picker = any(_at(entry, "model_picker_enabled") for entry in entries.values())
    models = {name: _facts(entry, has_picker) for name, entry in entries.items()}
    for name, entry in entries.items():
        # vLLM tells the context of a LoRA adapter's base model alone.
        if not models[name].context and (parent := models.get(str(_at(entry, "parent")))):
            models[name] = replace(models[name], context=parent.context)
    return models


def _is_named_as_by_ollama(entry: Any) -> bool:
    """Whether it is `[OWNER/]NAME:TAG`. Ollama gives a name with no owner to `library`."""
    path, _, tag = str(_at(entry, "id")).rpartition(":")
    return bool(path and tag) and _at(entry, "owned_by") == f"library/{path}".split("/")[-2]


class ModelList:
    """An upstream's models, refreshed in the background. The last good list serves while it is down."""

    def __init__(self, transport: Transport, access: Access) -> None:
        self.models: Mapping[str, ModelFacts] = {}
        # Why the latest attempt failed.
        self.error: TrunklineError | None = None
        self._transport = transport
        self._access = access
        self._fetching: asyncio.Task[None] | None = None
        self._began_at = 0.0
        self._was_unreachable = False

    def facts(self, name: str) -> ModelFacts:
        return self.find(name) or ModelFacts(server="ollama" if self._is_ollama else "")

    def find(self, name: str) -> ModelFacts | None:
        """Returns the facts of the listed model that answers to the name."""
        # Anthropic lists some models only with their date, and also answers to the name without it.
        dated = (facts for each, facts in self.models.items() if _DATE.sub("", each) == name)
        if facts := self.models.get(name) or self.models.get(LISTED_PREFIX + name) or next(dated, None):
            return facts
        if self._is_ollama:
            return self.models.get(f"{name}:latest")
        # llama.cpp answers to any name with its one model.
        only = next(iter(self.models.values())) if len(self.models) == 1 else None
        return only if only and only.server == "llama.cpp" else None

    @property
    def _is_ollama(self) -> bool:
        return next(iter(self.models.values()), ModelFacts()).server == "ollama"

    async def update(self, *, insist: bool) -> None:
        """Refreshes a stale list, and waits briefly if there is none. `insist` retries a failure at once."""
        # A server that has just come up must be known before its first turn, since that may choose the API.
        insist = insist or (self._was_unreachable and not self.models)
        age = time.monotonic() - self._began_at
        is_old = self._fetching is None or age > (RETRY_SECONDS if self.error else FRESH_SECONDS)
        if is_old or (insist and self.error):
            self.fetch()
        if self._fetching and not self._fetching.done() and not self.models and (insist or not self.error):
            await asyncio.wait([self._fetching], timeout=self._began_at + WAIT_SECONDS - time.monotonic())

    def fetch(self) -> asyncio.Task[None]:
        if self._fetching is None or self._fetching.done():
            self._fetching, self._began_at = asyncio.create_task(self._fetch()), time.monotonic()
        return self._fetching

    async def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
            await asyncio.wait([self._fetching])

    async def _fetch(self) -> None:
        error, self._was_unreachable = None, False
        try:
            models = await self._read()
            self.models = {name: self._with_last_context(name, facts) for name, facts in models.items()}
        except (UpstreamError, BrokenAnswer) as failure:
            error, self._was_unreachable = self._transport.explain(failure), isinstance(failure, Unreachable)
        except TrunklineError as failure:
            error = failure
        if error and str(error) != str(self.error):
            logger.warning("No list of models. %s", error)
        self.error = error

    async def _read(self) -> dict[str, ModelFacts]:
        authorization = await self._access.authorize()
        try:
            listed = await self._get_list(authorization)
        except UpstreamError as refusal:
            if refusal.status != 401 or not self._access.revoke(authorization):
                raise
            authorization = await self._access.authorize()
            listed = await self._get_list(authorization)
        entries = listed if isinstance(listed, list) else _at(listed, "data")
        if not isinstance(entries, list):
            raise BrokenAnswer("answered /models with no list")
        named = {name: entry for entry in entries if isinstance(name := _at(entry, "id"), str)}
        models = _models(named)
        if entries and all(map(_is_named_as_by_ollama, entries)):
            return await self._with_ollamas_contexts(authorization, models)
        if any(facts.server == "lm studio" for facts in models.values()):
            return await self._with_lm_studios_contexts(authorization, models)
        for name, facts in models.items():
            if facts.server == "llama.cpp" and _at(named[name], "status.value") in (None, "loaded"):
                models[name] = await self._with_properties(authorization, name, facts)
        return models

    def _with_last_context(self, name: str, facts: ModelFacts) -> ModelFacts:
        """A local server tells a model's context only while the model is loaded."""
        last = self.models.get(name)
        return replace(facts, context=last.context) if last and facts.server and not facts.context else facts

    async def _with_properties(
        self, authorization: Authorization, name: str, facts: ModelFacts
    ) -> ModelFacts:
        """Adds llama.cpp's real context size and image support. The query is for its router mode."""
        parts = urlsplit(server_root(authorization.base_url))
        query = "&".join(filter(None, [parts.query, urlencode({"model": name, "autoload": "false"})]))
        with contextlib.suppress(UpstreamError, BrokenAnswer):
            told = await self._get(authorization, urlunsplit(parts._replace(query=query)), "props")
            context = _count(told, "default_generation_settings.n_ctx") or facts.context
            return replace(facts, context=context, sees=_at(told, "modalities.vision") is not False)
        return facts

    async def _with_lm_studios_contexts(
        self, authorization: Authorization, models: dict[str, ModelFacts]
    ) -> dict[str, ModelFacts]:
        """Adds the context that each model was loaded with, which is mostly far below its maximum."""
        told = None
        with contextlib.suppress(UpstreamError, BrokenAnswer):
            told = await self._get(authorization, server_root(authorization.base_url), "api/v0/models")
        for entry in entries if isinstance(entries := _at(told, "data"), list) else ():
            if facts := models.get(name := str(_at(entry, "id"))):
                context, is_chat = _count(entry, "loaded_context_length"), _at(entry, "type") != "embeddings"
                models[name] = replace(facts, context=context, is_usable=is_chat)
        return models

    async def _with_ollamas_contexts(
        self, authorization: Authorization, models: dict[str, ModelFacts]
    ) -> dict[str, ModelFacts]:
        """Marks the models as Ollama's if its `/api/ps` answers, which tells each loaded model's context."""
        try:
            told = await self._get(authorization, server_root(authorization.base_url), "api/ps")
        except (UpstreamError, BrokenAnswer):
            if self._is_ollama:
                raise
            return models
        if not isinstance(loaded := _at(told, "models"), list):
            return models
        contexts = {str(_at(entry, "name")): _count(entry, "context_length") for entry in loaded}
        return {name: ModelFacts(context=contexts.get(name), server="ollama") for name in models}

    async def _get_list(self, authorization: Authorization) -> Any:
        if self._transport.config.kind != "messages":
            return await self._get(authorization, authorization.base_url, "models")
        # Such a `base_url` may lack its /v1, and Anthropic lists only 20 models unless asked for more.
        parts = urlsplit(server_root(authorization.base_url))
        root = urlunsplit(parts._replace(query=f"{parts.query}&limit=1000".lstrip("&")))
        return await self._get(authorization, root, "v1/models")

    async def _get(self, authorization: Authorization, base_url: str, path: str) -> Any:
        return await self._transport.look_up(joined_url(base_url, path), authorization.headers, object)
