"""`trunkline service`, with a systemctl that only records its calls."""

import shutil
import subprocess

import pytest

from tests.inference.models.fakes import write_program
from trunkline_cli.serve import user_unit
from trunkline_runtime.errors import StartupError


@pytest.fixture
def unit(tmp_path, programs, monkeypatch):
    write_program(programs, "systemctl", f'echo "$*" >>"{tmp_path}/calls"')
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "systemd/user/trunkline.service"


def test_the_unit_is_enabled_holds_no_secret_and_is_removed_again(unit, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LAB_KEY", "very-secret")
    monkeypatch.setenv("https_proxy", "http://ada:very-secret@proxy.example")
    upstream = "kind = 'chat'\nbase_url = 'http://127.0.0.1/v1'\napi_key_env = 'LAB_KEY'\nmodels = ['a']"
    (config := tmp_path / "own.toml").write_text(f"[upstreams.lab]\n{upstream}")
    user_unit.install(config)
    assert "very-secret" not in unit.read_text()
    assert "LAB_KEY" in (said := capsys.readouterr().out) and "https_proxy" in said
    user_unit.uninstall()
    assert not unit.exists()
    calls = [line.split()[1] for line in (tmp_path / "calls").read_text().splitlines()]
    assert calls == ["daemon-reload", "enable", "restart", "disable", "daemon-reload"]


def test_without_a_users_systemd_nothing_is_written(unit, programs):
    write_program(programs, "systemctl", "echo 'Failed to connect to bus' >&2; exit 1")
    with pytest.raises(StartupError, match="Failed to connect to bus"):
        user_unit.install(None)
    assert not unit.exists()


def test_a_unit_of_the_users_own_is_left_alone(unit):
    unit.parent.mkdir(parents=True)
    unit.write_text("[Service]")
    for command in (lambda: user_unit.install(None), user_unit.uninstall):
        with pytest.raises(StartupError, match="not written by this command"):
            command()
    assert unit.read_text() == "[Service]"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit_whatever_the_paths_hold(unit, tmp_path, monkeypatch):
    write_program(odd := tmp_path / "100% $odd é", "run", "")
    monkeypatch.setenv("TRUNKLINE_COMMAND", str(odd / "run"))
    (config := odd / 'a "b" \\.toml').touch()
    user_unit.install(config)
    assert r'/100%% $$odd é/a \"b\" \\.toml"' in unit.read_text()
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
