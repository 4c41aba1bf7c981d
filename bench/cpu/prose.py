"""Requests for text that copies nothing from its context."""

from pydoc_data.topics import topics
from typing import Any

# Short enough that a small model seldom starts to repeat itself, which drafts would gain from.
_OUTPUT_TOKENS = 64
_QUESTIONS = [
    "Write a long story about a lighthouse keeper.",
    "Explain at length why the sky is blue.",
    "Describe in detail how to bake bread.",
    "Write a long letter to a friend about a trip to the mountains.",
]
_BRIEF = "You are a helpful assistant."
# About 4,000 tokens of Python's own manual.
CONTEXTS = {"short": _BRIEF, "long": f"{_BRIEF}\n\n{topics['types'][:18_000]}"}
TEMPERATURES = {"greedy": 0.0, "sampled": 0.8}


def requests(context: str, temperature: float) -> list[dict[str, Any]]:
    # The filters are llama.cpp's defaults, and are named since a GGUF may name others.
    settings = {"temperature": temperature, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}
    return [
        settings | {"instructions": context, "input": question, "max_output_tokens": _OUTPUT_TOKENS}
        for question in _QUESTIONS
    ]
