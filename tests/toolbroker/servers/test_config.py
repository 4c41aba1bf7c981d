import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.toolbroker.servers.brokers import FAILED
from trunkline_runtime.config import load_config
from trunkline_runtime.config.mcp_files import read_entries
from trunkline_runtime.errors import StartupError
from trunkline_toolbroker.servers.registry import check_servers

CODEX = """
[mcp_servers.local]
command = "./bin/server"
args = ["${LEFT_ALONE}"]
env = { A = "1" }
env_vars = ["B", { name = "C", source = "local" }]
cwd = "work"
startup_timeout_ms = 1500
tool_timeout_sec = 5
required = true
supports_parallel_tool_calls = true
enabled_tools = ["a", "b"]
disabled_tools = ["b"]
default_tools_approval_mode = "approve"
tools.a = { approval_mode = "prompt", output_token_limit = 100 }

[mcp_servers.remote]
url = "https://tools.example/mcp"
bearer_token_env_var = "TOKEN"
http_headers = { A = "1" }
env_http_headers = { B = "B" }
scopes = ["read"]
oauth_resource = "https://tools.example"
oauth = { client_id = "me", callback_port = 4000 }

[mcp_servers.off]
command = "x"
enabled = false
"""
EDITOR = """\ufeff// saved by an editor
{
  "theme": "dark", /* another program's key */
  "servers": {
    "local": {
      "type": "stdio", "command": "bin/run", "autoApprove": [], "tools": ["*"],
      "args": ["${workspaceFolder}/src", "a,]", "/* kept */", 80,],
      "env": {"KEY": "${env:KEY}", "MODE": "${UNSET:-fast}", "PORT": 80, "NONE": null},
    },
    "old": {"type": "sse", "url": "https://tools.example/events", "headers": {"A": "Bearer ${KEY}"},
      "env": {"IGNORED": "${UNSET}"}},
    "off": {"command": "${UNSET}", "disabled": true}, // not started
  },
}
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(own="", files=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        (tmp_path / "own.toml").write_text(f"mcp_server_files = {list(files or ())}\n{own}")
        return load_config(tmp_path / "own.toml")

    return write_and_load


@pytest.mark.parametrize("is_own", [True, False])
def test_codex_tables_work_in_our_file_and_in_its_own(load, tmp_path, is_own):
    theirs = 'model = "x"\n' + CODEX.replace("cwd =", "key_of_a_newer_codex = 1\ncwd =")
    servers = (load(CODEX) if is_own else load(files={"config.toml": theirs})).mcp_servers
    local, remote = servers.values()
    assert (local.command, local.cwd) == (str(tmp_path / "work/bin/server"), str(tmp_path / "work"))
    assert (local.args, local.startup_seconds, local.tools["a"].approval_mode) == (
        ("${LEFT_ALONE}",),
        1.5,
        "prompt",
    )
    assert (remote.oauth.callback_port, remote.startup_seconds) == (4000, 30)
    assert local.obstacle is remote.obstacle is None


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('comand = "x"', "Did you mean `command`"),
        ('url = "https://a.example"\noauth.clientid = "x"', "clientid"),
        ('command = "x"\ntools.a.approval = "prompt"', "approval"),
        ("args = []", "either `command` or `url`"),
        ('command = "x"\nurl = "https://a.example"', "either `command` or `url`"),
        ('command = "x"\nbearer_token_env_var = "T"', "does not go with `command`"),
        ('url = "a.example"', "must start with http"),
        ('url = "https://a.example:port"', "[Pp]ort"),
        ('command = "x"\ntool_timeout_sec = 0', "tool_timeout_sec"),
    ],
)
def test_a_mistake_in_our_own_file_is_refused_by_name(load, table, message):
    with pytest.raises(StartupError, match=message) as refusal:
        load(f"[mcp_servers.one]\n{table}")
    assert "[mcp_servers.one" in str(refusal.value)


def test_an_editors_file_is_read_as_it_is(load, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "k")
    local, old = load(files={".vscode/mcp.json": EDITOR}).mcp_servers.values()
    assert local.args == (f"{tmp_path}/src", "a,]", "/* kept */", "80")
    assert local.command == str(tmp_path / "bin/run")
    assert local.env == {"KEY": "k", "MODE": "fast", "PORT": "80"}
    assert (old.transport, old.http_headers) == ("sse", {"A": "Bearer k"})


@given(st.dictionaries(st.text(), st.lists(st.text('/*,]}\\" \n'))))
def test_no_string_is_taken_for_a_comment_or_a_comma(tmp_path_factory, entries):
    path = tmp_path_factory.getbasetemp() / "strings.json"
    path.write_text(f'{{"mcpServers": /* " */ {json.dumps(entries)}, // "\n}}')
    assert read_entries(path) == entries


async def test_an_entry_that_we_cannot_use_fails_alone_with_its_reason(load):
    entries = {
        "UNSET is not set": {"command": "${UNSET}"},
        "only an editor": {"command": "x", "env": {"KEY": "${input:key}"}},
        "'ws'": {"type": "ws", "url": "ws://tools.example"},
        "`command` or `url`": {},
        "not a table": 7,
    }
    codex = '[mcp_servers.environment_id]\ncommand = "x"\nenvironment_id = "far"'
    statuses = await check_servers(load(files={"a.json": {"mcpServers": entries}, "b.toml": codex}))
    assert [status.state == FAILED and status.label in status.reason for status in statuses] == [True] * 6


def test_a_clash_names_both_places_unless_the_two_agree_or_we_switch_it_off(load):
    files = {"a.json": {"mcpServers": {"one": {"command": "x"}}}}
    assert list(load('[mcp_servers.one]\ncommand = "x"', files).mcp_servers) == ["one"]
    assert not load("[mcp_servers.one]\nenabled = false", files).mcp_servers
    with pytest.raises(StartupError, match=r"`one` is in both \[mcp_servers\] and .*a\.json"):
        load('[mcp_servers.one]\ncommand = "y"', files)
    with pytest.raises(StartupError, match=r"`one` is in both .*a\.json and .*b\.toml"):
        load(files=files | {"b.toml": '[mcp_servers.one]\ncommand = "y"'})


@pytest.mark.parametrize(
    ("content", "message"), [('/*\n*/{"a" 1}', "line 2 column 8"), ("[]", "`mcpServers`")]
)
def test_a_file_that_cannot_be_read_is_named(load, content, message):
    with pytest.raises(StartupError, match=rf"a\.json.*{message}"):
        load(files={"a.json": content})
