"""How much a server may send."""

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_TOOL_LIST_BYTES = 4 * 2**20
MAX_TOOL_LIST_PAGES = 1000
MAX_RESULT_CHARACTERS = 1_000_000

OVERSIZED = f"The server's answer is over the limit of {MAX_MESSAGE_BYTES // 2**20} MB."
