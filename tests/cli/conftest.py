import os

import pytest

from tests.inference.models.fakes import FakeHub, running


@pytest.fixture
def hub():
    with running(FakeHub()) as server:
        yield server


@pytest.fixture
def programs(tmp_path):
    """A folder at the front of the PATH."""
    return tmp_path / "bin"


@pytest.fixture
def env(tmp_path, hub, programs):
    """A new user's environment, with no GPU in sight and the fake hub."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "TRUNKLINE_", "XDG_"))
    }
    return inherited | {
        "HOME": str(tmp_path),
        "PATH": f"{programs}:{os.environ['PATH']}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_ENDPOINT": hub.url,
        "CUDA_VISIBLE_DEVICES": "-1",
        "TRUNKLINE_EXLLAMA_RELEASES": "",
    }
