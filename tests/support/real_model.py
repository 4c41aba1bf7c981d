"""Real, small models from the Hugging Face hub. They are downloaded and quantized once per machine."""

import functools
from pathlib import Path

from huggingface_hub import cached_assets_path, snapshot_download

from trunkline_inference.backends.llama_cpp.convert import quantized

SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The README's starter. Tests that need no tool call take the other, which is three times as quick.
GRANITE = "ibm-granite/granite-4.0-350m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@functools.cache
def real_model_folder(name=SMOLLM_135M):
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "runs/*"]))


def real_model_gguf(name=SMOLLM_135M):
    return quantized(real_model_folder(name), cached_assets_path("trunkline", "tests", "quantized"))
