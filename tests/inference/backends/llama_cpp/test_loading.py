import ctypes
import os
import subprocess
import sys

import pytest

from tests.inference.backends.llama_cpp.driving import uncached_logits
from tests.inference.backends.llama_cpp.tiny_gguf import IDS, TEMPLATE, WINDOW, write_tiny_gguf
from tests.support.conversations import user
from trunkline_inference.backends.llama_cpp import hardware, library, prerequisites
from trunkline_inference.backends.llama_cpp.model import GgufModel
from trunkline_inference.backends.llama_cpp.sizing import (
    WORKING_BYTES,
    Footprint,
    measure_footprint,
    plan_batch_tokens,
    plan_cache,
)
from trunkline_inference.core.backend import SamplingSettings
from trunkline_inference.core.loaded_model import DEFAULT_CONTEXT
from trunkline_inference.models.settings import configured
from trunkline_inference.prompt.probes import says, tool
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.turn.processor import TurnProcessor
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.config import ModelConfig
from trunkline_runtime.errors import StartupError

GIB = 2**30
HYBRID_4B = Footprint(per_cell=34 * 1024, per_sequence=50 * 2**20, sliding_window=0)


def test_a_load_is_quiet_and_reads_the_files_own_settings(load_model, tmp_path, capfd):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    model = load_model(write_tiny_gguf(tmp_path / "m.gguf", context=1000, metadata=metadata))
    assert capfd.readouterr() == ("", "")
    assert (model.engine, model.chat_template, model.backend.context) == ("llama.cpp", TEMPLATE, 1000)
    assert model.sampling == SamplingSettings(temperature=0.6, top_k=20, top_p=0.95)
    assert 0 < model.backend.cost(1) < model.backend.cost(512)


def test_a_file_without_sampling_settings_gets_cautious_ones(load_model, tmp_path):
    assert load_model(write_tiny_gguf(tmp_path / "m.gguf")).sampling == SamplingSettings(0.8, 40, 0.95, 0.05)


def test_a_split_file_loads_from_its_first_part(load_model, tmp_path):
    whole = load_model(write_tiny_gguf(tmp_path / "whole.gguf"))
    write_tiny_gguf(tmp_path / "split.gguf", split_tensors=20)
    split = load_model(tmp_path / "split-00001-of-00002.gguf")
    tokens = split.tokenizer.encode("too good")
    assert uncached_logits(split.backend, tokens) == pytest.approx(uncached_logits(whole.backend, tokens))
    (tmp_path / "split-00002-of-00002.gguf").rename(tmp_path / "elsewhere")
    with pytest.raises(StartupError, match="split-00002-of-00002"):
        load_model(tmp_path / "split-00001-of-00002.gguf")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"<html>Not found</html>", "invalid magic"),
        (lambda content: b"", "magic"),
        (lambda content: content[:2000], "failed to read"),
        (lambda content: content[:-2000], "corrupted or incomplete"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(load_model, tmp_path, capfd, damage, cause):
    path = write_tiny_gguf(tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=f"m.gguf.*{cause}"):
        load_model(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "future"}, "unknown model architecture: 'future'"),
        ({"general.sampling.temp": "warm"}, "temp is not a number"),
    ],
)
def test_an_unusable_model_is_refused_with_the_cause(load_model, tmp_path, metadata, cause):
    with pytest.raises(StartupError, match=cause):
        load_model(write_tiny_gguf(tmp_path / "m.gguf", metadata=metadata))


def test_a_missing_file_and_too_long_a_context_are_refused(load_model, tmp_path):
    with pytest.raises(StartupError, match="No such file"):
        load_model(tmp_path / "m.gguf")
    with pytest.raises(StartupError, match="513 tokens is more than the 512"):
        load_model(write_tiny_gguf(tmp_path / "m.gguf"), 513)


def test_weights_or_a_context_beyond_the_memory_are_refused(load_model, tmp_path, monkeypatch):
    path = write_tiny_gguf(tmp_path / "m.gguf", context=10**6)
    monkeypatch.setattr(hardware, "free_host_bytes", lambda: GIB)
    with pytest.raises(StartupError, match=r"1,000,000 tokens needs 3\.6 GB.*Set `context` to \d+"):
        load_model(path, 10**6)
    monkeypatch.setattr(hardware, "free_host_bytes", lambda: WORKING_BYTES)
    with pytest.raises(StartupError, match="Choose a smaller model"):
        load_model(path)


@pytest.mark.parametrize(
    ("architecture", "attention_layers", "state_bytes"),
    [
        ("llama", 4, 0),
        ("gemma3", 2, 2 * WINDOW * 256),
        ("qwen35", 2, 2 * 4 * (64 * 32 + 3 * 192)),
        ("mamba", 0, 4 * 4 * 128 * (16 + 3)),
    ],
)
def test_the_measured_footprint_is_the_architectures(tmp_path, architecture, attention_layers, state_bytes):
    footprint = measure_footprint(
        GgufModel(write_tiny_gguf(tmp_path / "m.gguf", architecture)), num_threads=1
    )
    assert footprint.per_cell - 2048 == pytest.approx(256 * attention_layers, abs=32)  # beside the mask
    assert footprint.per_sequence == pytest.approx(state_bytes, rel=0.1)


@pytest.mark.parametrize("free_gib", [1, 1.5, 2, 3, 4, 64])
def test_the_default_context_shrinks_to_fit_the_memory(free_gib):
    free_bytes = int(free_gib * GIB)
    plan = plan_cache(HYBRID_4B, free_bytes, trained_context=262144, asked=None)
    assert 4096 <= plan.context <= plan.num_cells
    assert (plan.context == DEFAULT_CONTEXT) == (free_gib >= 4)
    assert HYBRID_4B.total(plan.num_cells, plan.num_sequences) + WORKING_BYTES <= free_bytes


def test_the_context_that_a_refusal_advises_is_accepted():
    with pytest.raises(StartupError) as refusal:
        plan_cache(HYBRID_4B, 2 * GIB, trained_context=262144, asked=100_000)
    advised = int(str(refusal.value).split("`context` to ")[1].split()[0])
    assert plan_cache(HYBRID_4B, 2 * GIB, trained_context=262144, asked=advised).context == advised


def test_a_pass_is_short_on_few_cores_and_longer_for_small_models_experts_or_a_gpu(tmp_path):
    def rows(num_threads, num_weights=8 * 10**9, has_experts=False, is_gpu=False):
        return plan_batch_tokens(
            hardware.ComputeDevice("", num_threads, GIB, is_gpu), num_weights, has_experts
        )

    assert [rows(2, 135 * 10**6), rows(2, 360 * 10**6), rows(2, 17 * 10**8)] == [512, 256, 64]

    assert [rows(2), rows(8), rows(128), rows(2, has_experts=True), rows(2, is_gpu=True)] == [
        64,
        128,
        512,
        256,
        512,
    ]
    experts = {"llama.expert_count": 8, "llama.expert_used_count": 2}
    assert GgufModel(
        write_tiny_gguf(tmp_path / "experts", metadata=experts), vocabulary_only=True
    ).has_experts()
    assert not GgufModel(write_tiny_gguf(tmp_path / "dense")).has_experts()


def test_the_prerequisites_are_met_here_and_checking_them_imports_nothing_heavy():
    script = (
        f"import sys, {prerequisites.__name__} as prerequisites;"
        "print(prerequisites.missing(), {'numpy', 'cffi', 'gguf', 'xllamacpp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] set()\n"


def test_a_processor_without_avx2_is_named(tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text("flags\t: fpu sse4_2 avx f16c fma bmi2\n")
    monkeypatch.setattr(prerequisites, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(StartupError, match="lacks AVX2,"):
        library.Library()


def test_a_missing_openmp_library_is_named_with_its_package(monkeypatch):
    def fail(_path):
        raise OSError("libgomp.so.1: cannot open shared object file: No such file or directory")

    monkeypatch.setattr(ctypes, "CDLL", fail)
    (obstacle,) = prerequisites.missing()
    assert "apt-get install libgomp1" in obstacle


@pytest.mark.parametrize(("given", "spin_count"), [({}, "1000"), ({"OMP_WAIT_POLICY": "passive"}, None)])
def test_threads_spin_briefly_unless_the_user_has_chosen_how_they_wait(monkeypatch, given, spin_count):
    monkeypatch.setattr(os, "environ", dict(given))
    assert not prerequisites.missing()
    assert os.environ.get("GOMP_SPINCOUNT") == spin_count


def test_a_build_with_other_struct_defaults_is_refused(monkeypatch):
    monkeypatch.setitem(library._CONTEXT_DEFAULTS, "n_batch", 4096)
    with pytest.raises(StartupError, match=r"not the build.*n_batch"):
        library.Library()


def test_a_files_tool_template_serves_tools_and_its_special_tokens_reach_the_template(tmp_path):
    metadata = {
        "tokenizer.chat_template.tool_use": "{{ pad_token }}{{ tools | length }} tools" + TEMPLATE,
        "tokenizer.ggml.padding_token_id": IDS["<|channel|>"],
    }
    path = write_tiny_gguf(tmp_path / "m.gguf", metadata=metadata)
    template = ChatTemplate(GgufModel(path, vocabulary_only=True).chat_template())
    assert template.render([says("user", "Hi")], [tool()], {}) == "<|channel|>1 toolsHi<|im_end|>"
    assert template.render([says("user", "Hi")], [], {}) == "Hi<|im_end|>"


def test_a_template_file_rescues_a_model_without_a_template(load_model, tmp_path):
    model = load_model(write_tiny_gguf(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": None}))
    assert configured(model, ModelConfig()).chat_template == ""
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    turns = TurnProcessor(configured(model, ModelConfig(template_file=str(tmp_path / "t.jinja"))))
    assert turns.count_tokens(GenerateRequest(conversation=Conversation(items=[user("Hi")]))) == 3
