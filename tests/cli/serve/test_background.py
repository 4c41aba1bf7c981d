"""`serve --detach`, `status`, `logs`, `stop`, and the launchers' offer to start a server."""

import os
import pty
import stat
import subprocess

import msgspec
import psutil
import pytest

from bench.ports import free_port
from tests.cli.processes import TRUNKLINE, is_alive, only_message, run, wait_for
from tests.inference.models.fakes import write_program
from trunkline_cli import server_records
from trunkline_cli.agents.launcher import Edge
from trunkline_cli.serve import log_file, management, offer
from trunkline_runtime.errors import StartupError


@pytest.fixture
def port(env, tmp_path, monkeypatch):
    """The port in the user's configuration, which has only an upstream. No server outlives the test."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".local/state"))
    (folder := tmp_path / ".config/trunkline").mkdir(parents=True)
    upstream = f"[upstreams.lab]\nkind = 'chat'\nbase_url = '{env['HF_ENDPOINT']}'\nmodels = ['big']\n"
    (folder / "trunkline.toml").write_text(f"port = {(port := free_port())}\n{upstream}")
    yield port
    for server in server_records.running(server_records.Choice()):
        management.stop(server_records.Choice(server.port))


def test_a_launcher_starts_a_server_only_if_asked_and_the_commands_find_it(env, port, programs, tmp_path):
    write_program(programs, "claude", 'echo "$ANTHROPIC_BASE_URL"')
    assert "`trunkline serve --detach`" in only_message(run(["claude"], env))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    output = subprocess.check_output(
        ["setsid", "--ctty", "--wait", *TRUNKLINE, "claude"],
        env=env,
        stdin=terminal,
        stderr=terminal,
        text=True,
    )
    assert output == f"http://127.0.0.1:{port}\n"
    assert b"Start one in the background?" in os.read(keyboard, 4096)
    os.close(keyboard), os.close(terminal)

    [server] = server_records.running(server_records.Choice())
    process = psutil.Process(server.pid)
    services = process.children()
    assert process.cwd() == str(tmp_path)
    assert "already runs" in only_message(run(["serve", "--detach"], env))
    (tmp_path / ".config/trunkline/trunkline.toml").write_text("not TOML")
    status = run(["status"], env).stdout
    assert f"as process {server.pid}" in status and "Health:         ok" in status
    process.suspend()
    assert run(["stop"], env).stdout.endswith("Stopped.\n")
    assert not any(map(is_alive, services))
    assert run(["status"], env).returncode == 3
    assert "Trunkline is ready" in run(["logs"], env).stdout
    assert stat.S_IMODE(server_records.log_path(port).stat().st_mode) == 0o600


def test_a_start_that_fails_shows_its_cause(env, port, tmp_path):
    with (tmp_path / ".config/trunkline/trunkline.toml").open("a") as file:
        file.write("[mcp_servers.dead]\ncommand = 'false'\nrequired = true")
    assert "required MCP server 'dead' failed" in only_message(run(["serve", "--detach"], env))
    assert "required MCP server 'dead' failed" in server_records.log_path(port).read_text()
    wait_for(lambda: not server_records.running(server_records.Choice()))


def record(port, pid):
    return server_records.ServerRecord(pid, port, f"http://127.0.0.1:{port}", port, None, "", 0, True, None)


def test_a_record_that_a_crash_left_gets_no_other_process_stopped(port, capsys):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        with server_records.registered(record(port, bystander.pid)):
            pass
        assert list(server_records.known(server_records.Choice())) == [record(port, bystander.pid)]
        management.stop(server_records.Choice())
    assert (bystander.returncode, capsys.readouterr().out) == (0, "No server runs.\n")


def test_of_two_servers_one_must_be_chosen(port, tmp_path):
    second = msgspec.structs.replace(record(2, os.getpid()), config_file=str(tmp_path / "b.toml"))
    with server_records.registered(record(1, os.getpid())), server_records.registered(second):
        with pytest.raises(StartupError, match="--port 1 or --port 2"):
            server_records.only(server_records.running(server_records.Choice()))
        assert server_records.running(server_records.Choice(2)) == [second]
        assert server_records.running(server_records.Choice(config_file=tmp_path / "a/../b.toml")) == [second]


def test_a_launcher_that_misses_the_users_server_names_it_and_starts_no_second(port, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.setattr(offer, "_can_ask", lambda: pytest.fail("It would offer a second server."))
    for its_port, advice in ((1, "pass --url http://127.0.0.1:1."), (port, "is starting or stopping")):
        with server_records.registered(record(its_port, 1)), pytest.raises(StartupError, match=advice):
            offer.with_server(None, lambda url: Edge.at(url).catalog(None))


def test_the_log_is_bounded_and_a_follower_loses_no_line_to_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 40)
    monkeypatch.setattr(log_file, "_POLL_SECONDS", 0)
    path, lines = tmp_path / "log", [b"line %03d\n" % number for number in range(40)]
    log_file.append(path, lines[0])
    follower = log_file.read(path, 10, follows=True)
    seen = next(follower)
    for start in range(1, 40, 3):
        for line in lines[start : start + 3]:
            log_file.append(path, line)
        seen += next(follower) + next(follower)
    assert seen == b"".join(lines)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 80
    assert list(log_file.read(path, 6, follows=False)) == [b"".join(lines[-6:])]
