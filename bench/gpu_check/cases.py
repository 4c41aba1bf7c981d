"""The small models whose logits are checked: every architecture and weight format that the engine takes."""

from dataclasses import dataclass, field
from typing import Any

from bench.gpu_check.random_models import Config

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@dataclass(frozen=True)
class Case:
    family: str
    model_type: str
    weights: str
    settings: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.family} {self.weights}"

    def config(self, shape: Config) -> Config:
        names = {"architectures": [f"{self.family}ForCausalLM"], "model_type": self.model_type}
        return {**names, **shape, **self.settings}


CASES = (
    Case("Qwen3", "qwen3", "GPTQ", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    Case(
        "Qwen2",
        "qwen2",
        "EXL2",
        {
            "rope_theta": 1e5,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        },
    ),
    Case(
        "Llama",
        "llama",
        "FP16",
        {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True},
    ),
    Case("Mistral", "mistral", "GPTQ act-order", {"sliding_window": 20}),
    Case("Glm4", "glm4", "GPTQ v2"),
    Case(
        "Gemma2",
        "gemma2",
        "FP16",
        {"sliding_window": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    # Rounding can swap two experts that are nearly tied. With all of them chosen, that changes nothing.
    Case("Mixtral", "mixtral", "FP16", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    Case(
        "Qwen3Moe",
        "qwen3_moe",
        "GPTQ",
        {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    ),
)
