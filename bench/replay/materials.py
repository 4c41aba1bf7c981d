"""Where a replay's recordings, template and tokenizer lie."""

from pathlib import Path

from huggingface_hub import snapshot_download

from trunkline_runtime.errors import StartupError

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHARED = Path(__file__).resolve().parents[3] / "shared"
TEMPLATE = _SHARED / "templates/Qwen-Qwen2.5-7B-Instruct.jinja"
# Qwen3.8's, which writes reasoning.
REASONING_TEMPLATE = _SHARED / "templates/qwen38_chat_template.jinja"
# Qwen3's, which drops the reasoning before each new user message.
REWRITING_TEMPLATE = _SHARED / "templates/Qwen-Qwen3-0.6B.jinja"
WORKLOADS = _SHARED / "workloads"


def tokenizer_folder() -> Path:
    try:
        return Path(snapshot_download(TOKENIZER, allow_patterns="*.json", ignore_patterns="*/*"))
    except OSError as error:
        raise StartupError(f"Cannot get the tokenizer of {TOKENIZER}: {error}") from error
