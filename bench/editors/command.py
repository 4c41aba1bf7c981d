"""`scripts/bench editors`."""

import argparse
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bench.cpu.peer import Flags
from bench.cpu.servers import fetch_gguf
from bench.editors.sides import OURS, Json, Side, Timed, interleaved, started, timings, with_equal_output
from trunkline_inference.models.host import usable_cores

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CODER = "ibm-granite/granite-4.0-350m"
_PEER = "llama.cpp"
_EMBEDDING_PEERS: dict[str, Flags] = {
    _PEER: {"embedding": True},
    f"{_PEER} without flash attention": {"embedding": True, "flash_attn_type": 0},
}
# For each case: the requests, the inputs in each, and the characters in each input.
_EMBEDDING_CASES = {
    "query": (100, 1, 60),
    "chunk": (20, 1, 1200),
    "lines": (5, 64, 60),
    "index": (5, 16, 800),
}
# For each case: the characters before the cursor, and after it.
_FILES = {"small_file": (400, 100), "large_file": (6000, 1000)}
_KEYSTROKES = 6
_ABANDONED_AFTER_SECONDS = 0.3
_COMPLETIONS = "/v1/completions"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--embedder", metavar="SOURCE", default=EMBEDDER, help=f"default: {EMBEDDER}")
    parser.add_argument(
        "--coder", metavar="SOURCE", default=CODER, help=f"with Qwen's FIM tokens; default: {CODER}"
    )
    parser.add_argument("--only", choices=["embeddings", "completions"], help="run only this part")


def run(arguments: argparse.Namespace) -> Json:
    figures: Json = {"threads": usable_cores()}
    # Any large source file will do, and every machine has this one.
    code = Path(argparse.__file__).read_text()
    if arguments.only != "completions":
        with started(fetch_gguf(arguments.embedder), _EMBEDDING_PEERS) as sides:
            figures["embeddings"] = {"model": arguments.embedder} | _time_embeddings(sides, code)
    if arguments.only != "embeddings":
        with started(fetch_gguf(arguments.coder), {_PEER: {}}) as sides:
            figures["completions"] = {"model": arguments.coder} | _time_completions(sides, code)
    return figures


def _time_embeddings(sides: Mapping[str, Side], code: str) -> Json:
    figures, text = {}, " ".join(code.split())
    interleaved(sides, "/v1/embeddings", [{"input": "A warm-up."}])
    for case, (num_requests, num_inputs, size) in _EMBEDDING_CASES.items():
        inputs = [
            (2 * text)[start : start + size] for start in range(0, num_requests * num_inputs * size, size)
        ]
        bodies = [{"input": inputs[at : at + num_inputs]} for at in range(0, len(inputs), num_inputs)]
        results = interleaved(sides, "/v1/embeddings", bodies)
        cosines = np.sum(_vectors(results[OURS]) * _vectors(results[_PEER]), axis=1)
        figures[case] = timings(results) | {"least_cosine": round(cosines.min(), 6)}
    return figures


def _vectors(results: Sequence[Timed]) -> "np.ndarray":
    return np.array([entry["embedding"] for each in results for entry in each.answer["data"]])


def _time_completions(sides: Mapping[str, Side], code: str) -> Json:
    figures, start = {}, code.index("class HelpFormatter")
    interleaved(sides, _COMPLETIONS, [_keystroke("import ", "\n")])
    for case, (before, after) in _FILES.items():
        cursor = start + before
        suffix = code[cursor + _KEYSTROKES : cursor + after]
        bodies = [_keystroke(code[start : cursor + typed], suffix) for typed in range(1 + _KEYSTROKES)]
        opened = interleaved(sides, _COMPLETIONS, [bodies[0] | {"max_tokens": 1}])
        results = interleaved(sides, _COMPLETIONS, bodies[1:])
        texts = [[each.answer["choices"][0]["text"] for each in results[name]] for name in (OURS, _PEER)]
        figures[case] = {
            "input_tokens": opened[OURS][0].answer["usage"]["prompt_tokens"],
            "opened": timings(opened),
            "keystroke": timings(with_equal_output(results)),
            "same_text": f"{sum(map(str.__eq__, *texts))} of {_KEYSTROKES}",
        }
        start = cursor + after
    abandoned = _keystroke(code[start : start + _FILES["large_file"][0]], "") | {"stream": True}
    results = {name: [_after_abandoning(side, abandoned)] for name, side in sides.items()}
    return figures | {"after_a_cancel": timings(results)}


def _keystroke(prefix: str, suffix: str) -> Json:
    """The prompt has its FIM markers, as Zed's and Continue's do. llama.cpp's server ignores `suffix`."""
    prompt = f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    return {"prompt": prompt, "max_tokens": 16, "temperature": 0}


def _after_abandoning(side: Side, body: Json) -> Timed:
    """Times a short request that follows one whose client hung up during its prefill."""
    side.hang_up()
    side.send(_COMPLETIONS, body)
    time.sleep(_ABANDONED_AFTER_SECONDS)
    side.hang_up()
    return side.ask(_COMPLETIONS, _keystroke("def add(a, b):\n", "\n"))
