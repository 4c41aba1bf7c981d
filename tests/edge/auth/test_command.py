import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from trunkline_cli import main
from trunkline_runtime.errors import StartupError
from trunkline_runtime.key_file import Budget, Grant, key_hash

VERSION_1 = """{"version": 1, "keys": [{"name": "ada", "sha256": "ab", "created": "2027-01-02T03:04:05Z",
  "grant": {"models": ["a*"], "mcp_servers": [], "requests_per_minute": 5}}]}"""


@pytest.fixture
def keys(state):
    (path := state / "trunkline.toml").write_text(
        'state_dir = "."\n[models.coder]\nsource = "org/repo"\naliases = ["default"]'
    )
    return lambda *args: CliRunner().invoke(
        main.app, ["keys", *args, f"--config={path}"], catch_exceptions=False
    )


def test_a_key_is_printed_once_and_kept_only_as_a_hash(keys, file, state):
    secret = keys("add", "ada", "--model", "co*", "--model", "x", "--no-mcp", "--rate", "5").stdout.strip()
    [key] = file.read()
    assert (key.sha256, key.grant) == (key_hash(secret.encode()), Grant(("co*", "x"), (), 5))
    assert not any(secret in path.read_text() for path in state.iterdir())
    assert stat.S_IMODE(file.path.stat().st_mode) == 0o600
    assert keys("list").stdout.splitlines()[-1].split()[2:] == ["co*,", "x", "none", "5", "none"]
    keys("revoke", "ada")
    assert "has no key" in keys("list").stdout


def test_a_budget_is_given_changed_and_lifted_and_a_key_without_one_stays_as_released(keys, file):
    file.path.write_text(VERSION_1)
    keys("add", "bob", "--budget", "20")
    assert [key.grant.budget for key in file.read()] == [None, Budget(20, "month")]
    keys("budget", "ada", "0.5", "--per", "day")
    assert "$0.50 a day" in keys("list").stdout and file.read()[0].grant.models == ("a*",)
    for name in ("ada", "bob"):
        keys("budget", name, "none")
    assert "budget" not in file.path.read_text()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["add", "ada", "--budget", "nan"], "is no budget"),
        (["budget", "ada", "5"], "no key named"),
        (["add", "a\nb"], "cannot name a key"),
        (["add", "ada", "--model", "default"], "--model coder"),
        (["add", "ada", "--model", ""], "no name or pattern"),
        (["add", "ada", "--mcp", "https://*.example"], "no wildcard"),
        (["add", "ada", "--mcp", "fs", "--no-mcp"], "either"),
        (["revoke", "ada"], "no key named 'ada'"),
    ],
)
def test_a_mistake_is_named_and_closes_no_edge(keys, file, args, cause):
    with pytest.raises(StartupError, match=cause):
        keys(*args)
    assert file.content() is None


def test_the_first_format_is_read_and_a_file_that_is_not_understood_is_left_alone(keys, file):
    file.path.write_text(VERSION_1)
    assert file.read()[0].grant == Grant(("a*",), (), 5)
    with pytest.raises(StartupError, match="There is a key named"):
        keys("add", "ada")
    for content in (VERSION_1[:-1], VERSION_1.replace('"version": 1', '"version": 2')):
        file.path.write_text(content)
        with pytest.raises(StartupError, match=r"keys\.json"):
            keys("add", "bob")
        assert file.path.read_text() == content


def test_commands_at_once_lose_no_change(file):
    def churn(number):
        file.add(f"old{number}", Grant())
        file.add(f"new{number}", Grant())
        file.revoke(f"old{number}")
        return file.read()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(churn, range(16)))
    assert {key.name for key in file.read()} == {f"new{number}" for number in range(16)}
