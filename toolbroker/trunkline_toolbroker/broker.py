"""Offer and Resolve, with no transport. A tool set is named by its digest, and may be forgotten."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from trunkline_protos.conversation_pb2 import Tool, ToolName
from trunkline_protos.toolbroker_pb2 import OfferRequest, OfferResponse, ResolveRequest, ResolveResponse
from trunkline_runtime.errors import UnknownToolSet
from trunkline_toolbroker import custom_tools
from trunkline_toolbroker.tool_set import ToolSet

DEFAULT_CAPACITY_BYTES = 128 * 1024 * 1024

# About what a tool's respellings and patterns take in memory, for each character of its flat name.
_BYTES_PER_NAME_CHARACTER = 256


class Broker:
    """Keeps the tool sets last used, up to about `capacity_bytes`, and always the newest. Not thread-safe."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY_BYTES) -> None:
        self._free_bytes = capacity_bytes
        self._tool_sets: OrderedDict[str, tuple[ToolSet, int]] = OrderedDict()

    def offer(self, request: OfferRequest) -> OfferResponse:
        """Raises InvalidRequest for tools that cannot be offered."""
        content = OfferRequest(tools=request.tools).SerializeToString(deterministic=True)
        digest = hashlib.sha256(content).hexdigest()
        if digest not in self._tool_sets:
            self._keep(digest, ToolSet(request.tools), len(content) + _table_bytes(request.tools))
        tool_set = self._use(digest)
        names = [*(tool.name for tool in request.tools), *request.mentions]
        distinct: dict[tuple[str, str], ToolName] = {(name.namespace, name.name): name for name in names}
        return OfferResponse(
            digest=digest,
            tools=tool_set.offered_tools(),
            spellings=tool_set.spellings,
            aliases=map(tool_set.alias, distinct.values()),
            custom_input_key=custom_tools.INPUT_KEY,
        )

    def resolve(self, request: ResolveRequest) -> ResolveResponse:
        """Raises UnknownToolSet if the offer must be sent again."""
        if request.digest not in self._tool_sets:
            raise UnknownToolSet("The toolbroker does not know this tool set. Offer it again.")
        return self._use(request.digest).resolve(request.call)

    def _use(self, digest: str) -> ToolSet:
        self._tool_sets.move_to_end(digest)
        return self._tool_sets[digest][0]

    def _keep(self, digest: str, tool_set: ToolSet, size: int) -> None:
        while self._tool_sets and self._free_bytes < size:
            _, (_, freed) = self._tool_sets.popitem(last=False)
            self._free_bytes += freed
        self._tool_sets[digest] = tool_set, size
        self._free_bytes -= size


def _table_bytes(tools: Sequence[Tool]) -> int:
    return _BYTES_PER_NAME_CHARACTER * sum(tool.name.ByteSize() for tool in tools)
