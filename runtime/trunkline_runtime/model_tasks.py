"""What a local model can be asked for: chat, plain completion or embeddings."""

from trunkline_protos.conversation_pb2 import Conversation
from trunkline_protos.inference_pb2 import TASK_CHAT, TASK_COMPLETION, TASK_EMBEDDING, DescribeResponse, Task
from trunkline_runtime.errors import InvalidRequest

NO_CHAT = "has no chat template, so it serves only /v1/completions. To chat with it, set `template_file`."


def task_of(conversation: Conversation) -> "Task.ValueType":
    if conversation.HasField("embedding"):
        return TASK_EMBEDDING
    return TASK_COMPLETION if conversation.HasField("completion") else TASK_CHAT


def text_tasks(has_template: bool) -> "list[Task.ValueType]":
    """The tasks of a model that writes text."""
    return [TASK_CHAT, TASK_COMPLETION] if has_template else [TASK_COMPLETION]


def chats(model: DescribeResponse) -> bool:
    return TASK_CHAT in model.tasks or not model.tasks


def check_task(model: DescribeResponse, conversation: Conversation) -> None:
    """Raises InvalidRequest if the model is not made for what the request asks."""
    task = task_of(conversation)
    if task in (model.tasks or [TASK_CHAT]):
        return
    if TASK_EMBEDDING in model.tasks:
        reason = "is an embedding model, so it serves only /v1/embeddings."
    elif task == TASK_EMBEDDING:
        reason = "writes text, and makes no embeddings. Name an embedding model."
    else:
        reason = NO_CHAT if task == TASK_CHAT else "runs on a worker that is too old for /v1/completions."
    raise InvalidRequest(f"The model {model.model!r} {reason}")
