"""The stated limits on a request. docs/api.md lists them."""

from trunkline_runtime.rpc import MAX_MESSAGE_BYTES

_MEGABYTE = 1024 * 1024

MAX_BODY_BYTES = MAX_MESSAGE_BYTES
MAX_TOOLS = 2048
# Low enough that an offer, which adds spellings and aliases, still fits one gRPC message.
MAX_TOOL_BYTES = 16 * _MEGABYTE
MAX_MCP_SERVERS = 64
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_NESTING = 100


def megabytes(size: int) -> str:
    return f"{size // _MEGABYTE} MB"
