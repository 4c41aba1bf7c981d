import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from trunkline_runtime.credentials import Credential
from trunkline_runtime.errors import StartupError

KEY = Credential("TRUNKLINE_TEST_KEY", "key")


def test_a_secret_is_made_once_and_only_the_user_can_read_it(tmp_path):
    state = tmp_path / "new" / "state"
    assert KEY.find(state) is None
    secret = KEY.ensure(state)
    assert len(secret) >= 32
    assert KEY.ensure(state) == KEY.find(state) == secret != KEY.ensure(tmp_path)
    assert list(state.iterdir()) == [state / "key"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, state / "key")] == [0o700, 0o600]


def test_services_that_start_together_agree_on_the_secret(tmp_path):
    start = threading.Barrier(8, timeout=30)

    def ensure(_):
        start.wait()
        return KEY.ensure(tmp_path / "state")

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ensure, range(8)))) == 1


def test_the_environment_wins_and_is_never_written_down(tmp_path, monkeypatch):
    KEY.ensure(tmp_path)
    monkeypatch.setenv(KEY.variable, "chosen")
    assert KEY.ensure(tmp_path) == KEY.ensure(tmp_path / "other") == "chosen"
    assert not (tmp_path / "other").exists()


def test_what_an_editor_adds_is_no_part_of_the_secret(tmp_path, monkeypatch):
    (tmp_path / "key").write_bytes("chosen\r\n".encode("utf-8-sig"))
    assert KEY.ensure(tmp_path) == "chosen"
    monkeypatch.setenv(KEY.variable, "other\r\n")
    assert KEY.ensure(tmp_path) == "other"


def test_a_secret_that_no_header_can_carry_is_refused_without_being_shown(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY.variable, "geheim-ä")
    with pytest.raises(StartupError, match="TRUNKLINE_TEST_KEY must be printable ASCII") as raised:
        KEY.ensure(tmp_path)
    assert "geheim" not in str(raised.value)


def test_an_empty_file_is_no_secret(tmp_path):
    (tmp_path / "key").write_text("\n")
    with pytest.raises(StartupError, match="is empty"):
        KEY.ensure(tmp_path)


def test_a_state_folder_that_cannot_be_made_points_to_the_variable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"Cannot write .* Set TRUNKLINE_TEST_KEY"):
        KEY.ensure(tmp_path / "file" / "state")


def test_a_file_that_cannot_be_read_points_to_the_variable(tmp_path):
    (tmp_path / "key").mkdir()
    with pytest.raises(StartupError, match=r"Cannot read .* Set TRUNKLINE_TEST_KEY"):
        KEY.ensure(tmp_path)
