import pytest

from bench.gpu_check.cases import CASES, Case
from bench.gpu_check.logits import Sequences, logit_errors
from tests.exllamav2 import tiny
from tests.exllamav2.stand_in import CpuGpu
from trunkline_inference.backends.exllamav2.support import FAMILIES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_logits_match_transformers_along_every_path(tmp_path, case):
    gpu = CpuGpu()
    backend, reference = tiny.load(tmp_path, case, gpu)
    errors, by_graph = {}, set()
    gpu.replays = 0
    for path, error in logit_errors(backend, reference, tiny.LIMITS):
        errors[path] = error
        by_graph |= {path} if gpu.replays else set()
        gpu.replays = 0
    assert all(error < tiny.TOLERANCE for error in errors.values()), errors
    is_mixture = case.family in ("Mixtral", "Qwen3Moe")
    assert by_graph == {path for path in errors if not is_mixture and "eager" not in path}


def test_every_architecture_that_is_allowed_is_compared():
    assert {f"{case.family}ForCausalLM" for case in CASES} == FAMILIES.keys()


@pytest.mark.parametrize("normalizes", [True, False])
def test_each_row_of_a_mixture_gets_its_own_experts(tmp_path, normalizes):
    settings = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    case = Case("Qwen3Moe", "qwen3_moe", "GPTQ", settings | {"norm_topk_prob": normalizes})
    backend, reference = tiny.load(tmp_path, case, num_hidden_layers=1)
    assert (
        Sequences(backend, reference).step({backend.open(): (3, 3), backend.open(): (1, 1)}) < tiny.TOLERANCE
    )
