"""Estimates token counts from sizes in bytes, since an upstream's tokenizer is not available."""

from trunkline_protos.conversation_pb2 import Conversation

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1500


def tokens_in(num_bytes: int) -> int:
    return -(-num_bytes // _BYTES_PER_TOKEN)


def estimate_tokens(conversation: Conversation) -> int:
    parts = [part for item in conversation.items for part in (*item.message.parts, *item.result.parts)]
    images = [len(part.image_url) for part in parts if part.image_url]
    # A file's text is counted, and sealed reasoning is far longer than what it stands for.
    files = sum(part.file.ByteSize() for part in parts)
    sealed = sum(item.reasoning_state.ByteSize() for item in conversation.items)
    return tokens_in(conversation.ByteSize() - sum(images) - files - sealed) + len(images) * _TOKENS_PER_IMAGE
