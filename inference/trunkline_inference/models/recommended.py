"""The model to run when none is named. docs/models.md shows this table and the reasons for it."""

from dataclasses import dataclass

from trunkline_inference.models.engines import Engine
from trunkline_inference.models.hardware import Device, Kind
from trunkline_inference.models.sizes import GB


@dataclass(frozen=True)
class Recommendation:
    kind: Kind
    min_memory_gb: int  # for the weights and a cache of about 32k tokens
    source: str
    download_gb: int  # rounded; it is said before the hub is asked
    engine: Engine


# Within a kind the largest comes first, and the last row takes whatever is left.
RECOMMENDED = (
    Recommendation(Kind.NVIDIA, 30, "turboderp/Qwen3-32B-exl2@4.0bpw", 18, Engine.EXLLAMAV2),
    Recommendation(Kind.NVIDIA, 15, "TheMelonGod/Qwen3-14B-exl2@8hb-4.5bpw", 10, Engine.EXLLAMAV2),
    Recommendation(Kind.NVIDIA, 11, "TheMelonGod/Qwen3-8B-exl2@8hb-4.5bpw", 6, Engine.EXLLAMAV2),
    Recommendation(Kind.NVIDIA, 0, "JunHowie/Qwen3-4B-Instruct-2507-GPTQ-Int4", 3, Engine.EXLLAMAV2),
    Recommendation(Kind.METAL, 16, "unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 6, Engine.LLAMA_CPP),
    Recommendation(Kind.METAL, 0, "unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 3, Engine.LLAMA_CPP),
    Recommendation(Kind.CPU, 0, "unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 3, Engine.LLAMA_CPP),
)


def recommend(device: Device) -> Recommendation:
    memory = device.memory or 0
    return next(row for row in RECOMMENDED if row.kind is device.kind and memory >= row.min_memory_gb * GB)
