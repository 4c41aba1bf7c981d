import random

import numpy as np
import pytest

from tests.inference.backends.llama_cpp.driving import feed, uncached_logits
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf
from trunkline_inference.backends.llama_cpp.context import TILE_TOKENS, Context
from trunkline_inference.backends.llama_cpp.costs import PassCosts
from trunkline_inference.core.backend import Span

CURVE = {1: 0.01, 4: 0.02, 32: 0.128}


def taught(by_row, tiled):
    """Costs that have seen both kernels, at those seconds for a row's reading of one cached token."""
    costs = PassCosts(CURVE, logits_share=0.25)
    costs.record(128, 0, 500, 0.384 + 128 * 500 * tiled)
    costs.record(1, 1, 500, 0.01 + 500 * by_row)
    return costs


def test_a_row_without_logits_costs_less():
    costs = PassCosts(CURVE, logits_share=0.25)
    assert [costs.seconds(64, 64, 0), costs.seconds(64, 0, 0)] == pytest.approx([0.256, 0.192])


def test_every_row_pays_for_the_depth_at_its_own_kernels_price():
    costs = taught(by_row=4e-6, tiled=1e-6)
    predicted = [costs.seconds(1, 1, 4000), costs.seconds(4, 4, 4000), costs.seconds(64, 64, 4000)]
    assert predicted == pytest.approx([0.026, 0.084, 0.512])


def test_plain_steps_do_not_raise_the_learnt_price_of_a_draft():
    costs = taught(by_row=4e-6, tiled=1e-6)
    for _ in range(100):
        costs.record(4, 4, 1000, 0.028)
    for _ in range(100):
        costs.record(1, 1, 1000, 0.014)
    assert [costs.seconds(1, 1, 1000), costs.seconds(4, 4, 1000)] == pytest.approx([0.014, 0.028])


def test_drafts_do_not_lower_the_price_of_a_plain_step():
    costs = taught(by_row=4e-6, tiled=1e-6)
    costs.record(4, 4, 1000, 0.028)
    assert costs.seconds(1, 1, 1000) == pytest.approx(0.014)


def test_one_disturbed_draft_does_not_end_drafting():
    costs = taught(by_row=4e-6, tiled=1e-6)
    costs.record(4, 4, 1000, 5.0)
    costs.record(1, 1, 1000, 0.014)
    assert costs.seconds(4, 4, 1000) == pytest.approx(0.036)


def test_costs_measured_on_a_busy_machine_come_down():
    costs = PassCosts(CURVE, logits_share=0.25)
    for _ in range(100):
        costs.record(1, 1, 100, 0.005)
    assert [costs.seconds(1, 1, 100), costs.seconds(4, 4, 100)] == pytest.approx([0.005, 0.01], rel=0.01)


def test_a_pass_is_padded_only_where_a_whole_tile_is_cheaper():
    costs = taught(by_row=4e-6, tiled=1e-6)
    assert [costs.cheapest_size(rows, 1, 8000) for rows in (16, 40, 70)] == [16, TILE_TOKENS, 70]
    assert costs.cheapest_size(40, 1, 100) == 40
    assert taught(by_row=1e-6, tiled=1e-6).cheapest_size(60, 1, 8000) == 60


def test_one_disturbed_pass_cannot_make_decoding_padded():
    assert taught(by_row=1.0, tiled=1e-6).cheapest_size(1, 1, 8000) == 1


@pytest.fixture
def padded_rows(monkeypatch):
    """Pads wherever the backend asks, and gives the rows of each pass."""
    process, rows = Context.process, []

    def counted(context, appends):
        rows.append(sum(len(append.tokens) for append in appends))
        process(context, appends)

    monkeypatch.setattr(PassCosts, "cheapest_size", lambda self, rows, *_: max(rows, TILE_TOKENS))
    monkeypatch.setattr(Context, "process", counted)
    return rows


@pytest.mark.parametrize(("architecture", "rows"), [("llama", TILE_TOKENS), ("qwen35", 40)])
def test_padding_changes_no_logits_and_leaves_no_trace(load_model, tmp_path, padded_rows, architecture, rows):
    backend = load_model(write_tiny_gguf(tmp_path / "m.gguf", architecture)).backend
    texts = [random.Random(seed).choices(range(256), k=80) for seed in range(2)]
    slots = [backend.open(), backend.open()]
    for start in range(0, 80, 20):
        for slot in slots:
            backend.reserve(slot, start + 20)
        backend.forward([Span(s, text[start : start + 20], 1) for s, text in zip(slots, texts, strict=True)])
    assert padded_rows[-4:] == [rows] * 4
    for text, logits in zip(texts, [row.copy() for (row,) in backend.logits()], strict=True):
        np.testing.assert_allclose(logits, uncached_logits(backend, text), atol=0.05)


def test_a_full_cache_is_not_padded(load_model, tmp_path, padded_rows):
    backend = load_model(write_tiny_gguf(tmp_path / "m.gguf", context=512)).backend
    feed(backend, backend.open(), 0, [1] * 512)
    slot = backend.open()
    feed(backend, slot, 0, [2] * 490)
    feed(backend, slot, 490, [3] * 20)
    assert padded_rows[-1] == 20
