"""Decode, prefill and memory on the large model. Each is one forced turn through the engine's scheduler."""

import dataclasses
import random
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench.replay.race import STOCK, Race, fresh_output
from bench.replay.recordings import RecordedTurn, recorded_turns
from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.model_folder import read_chat_template, read_json

_PROBE_REPEATS = 8


@dataclasses.dataclass(frozen=True)
class Sizes:
    decode_tokens: int = 512
    prefill_tokens: int = 32768
    # Far more than the GPU's own cache.
    probe_bytes: int = 1 << 30


def measure(race: Race, folder: Path, sizes: Sizes, gpu: Gpu) -> dict[str, Any]:
    """The folder's tokenizer must have a token for each letter, and no merges."""
    bandwidth = _bandwidth(gpu, sizes.probe_bytes)
    decode = _turn(race, folder, 16, sizes.decode_tokens)
    prefill = _turn(race, folder, sizes.prefill_tokens, 1)
    contests = {"decode": [[decode]], "prefill": [[prefill]]}
    weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    with race.ours() as model:
        ours = race.time_ours(model, contests)
        backend: Any = model.backend
        extra_bytes = gpu.used_bytes() - weight_bytes - backend.cache_bytes
        token_bytes = backend.token_bytes
    del model, backend  # with their weights
    stock = race.time_stock(contests)[STOCK]
    config = read_json(folder / "config.json")
    # A step reads one row of the embeddings, all other weights, and the context.
    read_bytes = weight_bytes - 2 * config["vocab_size"] * config["hidden_size"]
    read_bytes += token_bytes * (len(decode.prompt) + sizes.decode_tokens // 2)
    rates = [sizes.decode_tokens / engine["decode"].seconds for engine in (ours, stock)]
    return {
        "decode_tokens_per_second": round(rates[0], 1),
        "decode_stock_tokens_per_second": round(rates[1], 1),
        "decode_speedup": round(rates[0] / rates[1], 3),
        "decode_passes": ours["decode"].passes,
        "bandwidth_gb_per_second": round(bandwidth / 1e9, 1),
        "decode_share_of_bandwidth_limit": round(rates[0] * read_bytes / bandwidth, 3),
        "prefill_tokens": ours["prefill"].prompt_tokens,
        "prefill_seconds": round(ours["prefill"].seconds, 3),
        "prefill_stock_seconds": round(stock["prefill"].seconds, 3),
        "prefill_speedup": round(stock["prefill"].seconds / ours["prefill"].seconds, 3),
        "gb_beyond_weights_and_cache": round(extra_bytes / 1e9, 3),
    }


def _turn(race: Race, folder: Path, num_letters: int, num_output_tokens: int) -> RecordedTurn:
    text = "".join(random.Random(0).choices(string.ascii_letters, k=num_letters))
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "."}]
    [turn] = recorded_turns({"messages": messages}, race.tokenizer, read_chat_template(folder))
    return dataclasses.replace(turn, output=fresh_output(race.tokenizer.vocabulary, num_output_tokens))


def _bandwidth(gpu: Gpu, num_bytes: int) -> float:
    """The better of a sum and a copy, in bytes read and written per second."""
    source, target = torch.rand((2, num_bytes // 4), device=gpu.device)

    def rate(run: Callable[[], object], moved: int) -> float:
        def repeat() -> None:
            for _ in range(_PROBE_REPEATS):
                run()

        return _PROBE_REPEATS * moved / gpu.seconds(repeat)

    return max(rate(source.sum, num_bytes), rate(lambda: target.copy_(source), 2 * num_bytes))
