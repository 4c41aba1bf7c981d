"""Sends an upstream what a turn can do without: PDFs, a temperature, and a client's extra fields."""

import re
from collections.abc import AsyncGenerator, Mapping, Sequence, Set
from contextlib import aclosing

from trunkline_edge.core.errors import report_for
from trunkline_edge.core.extra_fields import SHAPING_FIELDS, leave_out_fields
from trunkline_edge.core.interfaces import Model
from trunkline_edge.files.reader import file_parts
from trunkline_edge.upstreams.model import UpstreamModel
from trunkline_protos.conversation_pb2 import Conversation, Event, File
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import TrunklineError

# These would have a gateway or a server use another model, account, address or template, run its own
# tools, or share another key's cache. Those are the operator's choices.
_WITHHELD = frozenset(
    {
        *("models", "fallbacks", "context_window_fallbacks", "content_policy_fallbacks", "route", "preset"),
        *("api_base", "base_url", "api_key", "headers", "extra_headers", "extra_body", "user_config"),
        *("chat_template", "lora", "lora_path", "plugins", "id_slot", "cache_salt", "kv_transfer_params"),
        "n_cmpl",  # llama.cpp's `n`
    }
)
_IS_UNKNOWN = re.compile(
    r"unsupported|not supported|unknown|unrecogni[sz]ed|not permitted|not allowed|unexpected", re.IGNORECASE
)
_MAX_NAME_LENGTH = 100


def takes_pdfs(model: Model) -> bool:
    return isinstance(model, UpstreamModel) and (model.facts.takes_pdfs or model.vendor.takes_pdfs)


class ModelWithExtras:
    """An upstream's model for one request. It sends the turn again without the extras that are refused.

    `left_out` gets the fields that are not sent, before the first event.
    """

    def __init__(
        self, model: UpstreamModel, tenant: str, fields: Mapping[str, bytes], left_out: set[str]
    ) -> None:
        self._model = model
        self._tenant = tenant
        self._left_out = left_out
        self._fields = {name: value for name, value in fields.items() if self._may_pass(name)}
        leave_out_fields([name for name in fields if name not in self._fields], left_out)

    def left_out(self, conversation: Conversation) -> Set[str]:
        return self._model.left_out(conversation)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        conversation, remembered = request.conversation, self._model.learned.refused_extras
        conversation.extra_fields.update(self._fields)
        for part in file_parts(conversation) if remembered else ():
            if self._key(part.file) in remembered:
                part.ClearField("file")
        refused: list[int] = []
        has_output = False
        while True:
            try:
                async with aclosing(self._model.generate(request, self._left_out)) as batches:
                    async for batch in batches:
                        if not has_output:
                            has_output = True
                            remembered.update(dict.fromkeys(refused))
                            # The model may have been moved to another endpoint meanwhile.
                            if not self._is_chat(bool(conversation.tools)):
                                leave_out_fields(self._fields, self._left_out)
                        yield batch
                return
            except TrunklineError as error:
                if has_output or report_for(error).status != 400:
                    raise
                if not (
                    dropped := self._drop_fields(conversation, str(error)) or self._drop_pdfs(conversation)
                ):
                    raise
                refused += dropped

    def _is_chat(self, has_tools: bool = False) -> bool:
        return (
            self._model.transport.config.kind == "chat"
            and self._model.endpoint(has_tools) == "chat/completions"
        )

    def _may_pass(self, name: str) -> bool:
        is_refused = self._key(name) in self._model.learned.refused_extras
        return self._is_chat() and len(name) <= _MAX_NAME_LENGTH and name not in _WITHHELD and not is_refused

    def _drop_fields(self, conversation: Conversation, refusal: str) -> list[int]:
        """Drops the fields that the refusal calls unknown. One that shapes the answer stays, and so fails."""
        words = set(re.findall(r"[\w$-]+", refusal)) if _IS_UNKNOWN.search(refusal) else set()
        names = (words & self._fields.keys()) - SHAPING_FIELDS.keys()
        for name in names:
            del self._fields[name], conversation.extra_fields[name]
        self._left_out.update(names)
        return [self._key(name) for name in names]

    def _drop_pdfs(self, conversation: Conversation) -> list[int]:
        """Falls back on the PDFs' text. Upstreams word their limits on pages and size in many ways."""
        keys = []
        for part in file_parts(conversation):
            keys.append(self._key(part.file))
            part.ClearField("file")
        return keys

    def _key(self, extra: str | File) -> int:
        identity = extra if isinstance(extra, str) else (extra.name, extra.ByteSize())
        return hash((self._tenant, self._model.name, identity))
