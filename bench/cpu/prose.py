"""Requests for text that copies nothing from its context."""

from pydoc_data.topics import topics
from typing import Any

# Short enough that a small model seldom starts to repeat itself, which drafts would gain from.
_OUTPUT_TOKENS = 64
# Each is asked once at each temperature, since a second answer could be drafted from the first.
QUESTIONS = [
    "Write a long story about a lighthouse keeper.",
    "Explain at length why the sky is blue.",
    "Describe in detail how to bake bread.",
    "Write a long letter to a friend about a trip to the mountains.",
    "Write a long essay on the history of printing.",
    "Explain at length how a bicycle's gears work.",
    "Describe in detail the life of a honey bee.",
    "Write a long speech for a teacher who is retiring.",
    "Write a long review of an imaginary restaurant.",
    "Explain at length what causes inflation.",
    "Describe in detail a night market in summer.",
    "Write a long fable about a fox and a heron.",
    "Write a long report on the state of coral reefs.",
    "Explain at length how vaccines protect people.",
    "Describe in detail how violins are made.",
    "Write a long diary entry by an astronaut.",
    "Write a long biography of an invented painter.",
    "Explain at length why earthquakes happen.",
    "Describe in detail a game of chess between two children.",
    "Write a long article on growing tomatoes.",
    "Write a long guide for visitors to Lisbon.",
    "Explain at length why people dream.",
    "Describe in detail a train journey in winter.",
    "Write a long argument for public libraries.",
]
_BRIEF = "You are a helpful assistant."
# About 4,000 tokens of Python's own manual.
CONTEXTS = {"short": _BRIEF, "long": f"{_BRIEF}\n\n{topics['types'][:18_000]}"}
TEMPERATURES = {"greedy": 0.0, "sampled": 0.8}


def requests(context: str, temperature: float, count: int) -> list[dict[str, Any]]:
    # The filters are llama.cpp's defaults, and are named since a GGUF may name others.
    settings = {"temperature": temperature, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}
    return [
        settings | {"instructions": context, "input": question, "max_output_tokens": _OUTPUT_TOKENS}
        for question in QUESTIONS[:count]
    ]
