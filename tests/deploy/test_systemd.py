import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.files import ROOT


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    unit = (ROOT / "deploy/systemd/trunkline.service").read_text()
    file = tmp_path / "trunkline.service"
    file.write_text(unit.replace("/opt/trunkline/bin", str(Path(sys.executable).parent)))
    result = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    # It only warns of a key or a value that it does not know.
    assert (result.returncode, file.name in result.stderr) == (0, False), result.stderr
