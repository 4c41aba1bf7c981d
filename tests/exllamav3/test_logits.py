import pytest

from bench.gpu_check.exl3_logits import logit_errors
from tests.exllamav3 import tiny


@pytest.mark.parametrize("family", [tiny.HYBRID, tiny.DENSE, tiny.SLIDING])
def test_logits_match_transformers_along_every_path(written, family):
    folder, reference = written(family)
    backend = tiny.load(folder).backend
    assert backend.rewinds == (family == tiny.DENSE)
    errors = dict(logit_errors(backend, reference, tiny.LIMITS))
    print(errors)
    assert max(errors.values()) < tiny.TOLERANCE, errors
