"""What `scripts/gpu-check` runs for each engine."""

import dataclasses

from bench.gpu_check import cases, exl3_logits, exl3_models, logits, random_models
from bench.gpu_check.checks import Suite
from bench.gpu_check.speed import Sizes
from bench.replay.engines import CONTENDERS, Contender
from trunkline_inference.backends.exllamav2 import extension as exllamav2
from trunkline_inference.backends.exllamav3 import extension as exllamav3

_SMALL_SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1000,
    "max_position_embeddings": 2048,
}


def _with_tunings(contender: Contender, count: int) -> Contender:
    rules = dataclasses.replace(contender.rules, tunings=contender.rules.tunings[:count])
    return dataclasses.replace(contender, rules=rules)


SUITES = {
    "exllamav2": Suite(
        steps={
            "logits": 80,
            "sampling": 10,
            "tool-call": 5,
            "cache": 20,
            "long-context": 20,
            "products": 50,
            "speed": 80,
            "replay": 140,
            "split": 10,
            "llama-cpp": 5,
        },
        extension=exllamav2.EXTENSION,
        contender=_with_tunings(CONTENDERS["exllamav2"], 2),
        write_small=random_models.write_model,
        walk=logits.logit_errors,
        cases=cases.CASES,
        small_shape=_SMALL_SHAPE,
        # The extension adds up its products in FP16.
        tolerance=0.08,
    ),
    "exllamav3": Suite(
        steps={
            "logits": 150,
            "sampling": 10,
            "tool-call": 5,
            "cache": 120,
            "split": 30,
            "llama-cpp": 5,
            "long-speed": 300,
            "replay": 400,
        },
        extension=exllamav3.EXTENSION,
        contender=_with_tunings(CONTENDERS["exllamav3"], 1),
        write_small=exl3_models.write_model,
        walk=exl3_logits.logit_errors,
        cases=exl3_models.CASES,
        small_shape=_SMALL_SHAPE | {"vocab_size": 1024},
        # It multiplies in 8-bit integers where it can, and a delta net works in BF16.
        tolerance=0.5,
        sizes=Sizes(prefill_tokens=100_000),
    ),
}
