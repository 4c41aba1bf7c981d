import importlib.util
import os

import pytest
import torch

from trunkline_inference.backends.cuda import extension
from trunkline_inference.backends.exllamav2 import prerequisites
from trunkline_inference.backends.exllamav2.extension import EXTENSION
from trunkline_runtime.errors import StartupError

TINY_MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "exllamav2_ext", "built here", -1};
PyMODINIT_FUNC PyInit_exllamav2_ext() { return PyModule_Create(&definition); }
"""


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "TORCH_EXTENSIONS_DIR": str(tmp_path / "builds")})
    monkeypatch.setattr(extension.Extension, "is_installed", lambda _: False)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The one source file of a stand-in for ExLlamaV2's package."""
    (tmp_path / EXTENSION.name).mkdir()
    monkeypatch.setattr(
        "trunkline_inference.backends.exllamav2.extension.package_folders", lambda _: [tmp_path]
    )
    return tmp_path / EXTENSION.name / "module.cpp"


def test_it_builds_once_for_the_named_gpus_and_is_found_for_each(source, capsys, monkeypatch):
    monkeypatch.setattr(extension, "configure_logging", lambda _: None)
    source.write_text(TINY_MODULE)
    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0+PTX 8.6"
    EXTENSION.main()
    source.unlink()
    path = EXTENSION.ensure([(8, 9)])
    assert capsys.readouterr().out == f"{path}\n"
    spec = importlib.util.spec_from_file_location("elsewhere.exllamav2_ext", path)
    assert importlib.util.module_from_spec(spec).__doc__ == "built here"
    assert [EXTENSION.find([gpu]) for gpu in [(9, 0), (8, 0), (12, 0)]] == [path, None, None]
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert EXTENSION.find([(9, 0)]) is None


def test_no_more_compilers_run_than_a_containers_memory_holds(monkeypatch):
    os.environ.pop("MAX_JOBS", None)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(extension, "free_host_bytes", lambda: 16 << 30)
    extension.Extension("ExLlamaV2", lambda folder: (folder / "exllamav2_ext.so").touch()).ensure([(9, 0)])
    assert os.environ["MAX_JOBS"] == "5"


def test_a_failed_build_keeps_its_output_and_is_never_found(source):
    source.write_text("#error no such luck")
    with pytest.raises(StartupError, match=r"did not compile.*build\.log"):
        EXTENSION.ensure([(9, 0)])
    assert "no such luck" in EXTENSION.location([(9, 0)]).with_name("build.log").read_text()
    assert EXTENSION.find([(9, 0)]) is None


@pytest.mark.parametrize(
    ("cuda", "capability", "nvcc", "message"),
    [
        (None, None, None, "has no CUDA"),
        ("13.0", None, None, "install an NVIDIA driver"),
        ("13.0", (7, 5), None, "too old"),
        ("13.0", (9, 0), None, "nvcc is missing: install the CUDA 13 toolkit"),
        ("13.0", (9, 0), (12, 8), "nvcc is of CUDA 12"),
    ],
)
def test_what_is_missing_is_named_with_its_remedy(monkeypatch, cuda, capability, nvcc, message):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")
    monkeypatch.setattr(extension, "gpu_capabilities", lambda: [(9, 0), capability] if capability else [])
    monkeypatch.setattr(extension, "nvcc_version", lambda: nvcc)
    [problem] = prerequisites.missing()
    assert message in problem


def test_a_built_extension_needs_only_the_c_compiler_that_triton_uses(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(extension, "gpu_capabilities", lambda: [(9, 0)])
    monkeypatch.setattr(extension, "nvcc_version", lambda: None)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    os.environ.pop("CC", None)
    assert len(prerequisites.missing()) == 4
    built = EXTENSION.location([(9, 0)])
    built.parent.mkdir(parents=True)
    built.touch()
    assert prerequisites.missing() == ["A C compiler is missing: install gcc."]
