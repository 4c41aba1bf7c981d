"""The limits on a request's size. docs/security.md lists them."""

from trunkline_runtime.rpc import MAX_MESSAGE_BYTES

_MEGABYTE = 1024 * 1024

MAX_BODY_BYTES = MAX_MESSAGE_BYTES
# The total size of the bodies of one API key's open requests.
MAX_HELD_BYTES = 8 * MAX_BODY_BYTES
MAX_HEAD_BYTES = 64 * 1024
MAX_ARRIVAL_SECONDS = 300
# Each JSON value costs time and memory, however few bytes it takes.
MAX_VALUES = 1_000_000
MAX_ITEMS = 100_000
MAX_PARTS = 250_000
MAX_TOOLS = 2048
# Low enough that an offer, which adds spellings and aliases, still fits one gRPC message.
MAX_TOOL_BYTES = 16 * _MEGABYTE
# A large grammar is slow for a worker to compile. Codex's apply_patch grammar has about 600 characters.
MAX_GRAMMAR_CHARACTERS = 100_000
MAX_MCP_SERVERS = 64
MAX_EMBEDDING_INPUTS = 2048
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_NESTING = 100
MAX_FIELDS = 256
MAX_TEMPLATE_VARIABLE_BYTES = 64 * 1024
# Once a conversation's attached files pass either of these, the later ones become notes.
MAX_FILES = 100
MAX_FILE_CHARACTERS = 16_000_000


def megabytes(size: int) -> str:
    return f"{size // _MEGABYTE} MB"
