from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trunkline_runtime.config import Config, ModelConfig, UpstreamConfig, load_config
from trunkline_runtime.config.tables import TableReader
from trunkline_runtime.errors import StartupError

CODER = '[models.coder]\nsource = "org/repo:Q4_K_M"\ncontext = 65536\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "trunkline.toml"
        path.write_bytes(text.encode(encoding))
        return load_config(path)

    return load


def test_no_file_and_an_empty_file_mean_the_same(load):
    assert load_config(None) == Config()
    assert load("").state_path == Config().state_path == Path.home() / ".local/state/trunkline"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_from_any_editor(load, encoding, newline):
    config = load(CODER.replace("\n", newline), encoding)
    assert config.models == {"coder": ModelConfig(source="org/repo:Q4_K_M", context=65536)}


def test_a_file_in_another_encoding_is_refused(load):
    with pytest.raises(StartupError, match="Save it as UTF-8"):
        load(CODER, "utf-16")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"Cannot read .*absent\.toml: No such file"):
        load_config(tmp_path / "absent.toml")


def test_relative_paths_start_at_the_file(load, tmp_path):
    (tmp_path / "model.gguf").touch()
    config = load('state_dir = "state"\n[models.here]\nsource = "model.gguf"\ntemplate_file = "t.jinja"')
    assert config.models["here"].template_file == str(tmp_path / "t.jinja")
    assert config.state_path == tmp_path / "state"
    assert config.models["here"].source == str(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('statedir = "x"', "unknown key `statedir`. Did you mean `state_dir`?"),
        ('STATE_DIR = "x"', "Did you mean `state_dir`?"),
        ('[model.coder]\nsource = "x"', "Did you mean `models`?"),
        (CODER + "contxt = 1", "unknown key `contxt` in [models.coder]. Did you mean `context`?"),
        ("zzz = 1", "The keys are state_dir, "),
        ('[models.qwen3.5]\nsource = "x"', "Quote a name that has a dot"),
        ('[models.qwen3:8b]\nsource = "x"', "Quote a name that has a colon"),
        (CODER + "idle_minutes = 5", "move it to the top of the file"),
        ('host = "0.0.0.0:11434"', "The port goes in `port`"),
        ('host = "http://localhost"', "Write only a name or an address"),
        ('[models]\nsource = "x"', "its own [models.NAME] table"),
        ("[models.coder]", "[models.coder] needs either `source` or `workers`"),
        ('[models.coder]\nsource = ""', "[models.coder] needs either `source` or `workers`"),
        (CODER + 'workers = "gpu:8752"', "[models.coder] needs either `source` or `workers`"),
        (
            CODER.replace("65536", '"64k"'),
            "[models.coder]: Expected `int | null`, got `str` - at `$.context`",
        ),
        (CODER.replace("65536", "8"), "[models.coder]: Expected `int` >= 256"),
        (CODER + "top_p = 0", "$.top_p"),
        (CODER + "temperature = nan", "$.temperature"),
        (CODER + "gpus = 0", "$.gpus"),
        (
            CODER + 'aliases = ["b"]\n[models.b]\nsource = "x"',
            "The alias 'b' in [models.coder] already names b",
        ),
        ('[upstreams.a]\nkind = "openai"', 'Known values: "chat", "copilot", '),
        (CODER + "cache_bits = 6", "Known values: 4, 8, 16."),
        ('[mcp_servers.a]\noauth.grant = "x"', '"authorization_code", "client_credentials".'),
        ('[mcp_servers.a]\nenv_vars = [{ name = "A", source = "x" }]', '"local", "remote".'),
        ('allowed_mcp_urls = ["https://*.example"]', "with no wildcard"),
        ("port = 0", "$.port"),
        ("memory_gb = 0", "memory_gb"),
        ('allowed_hosts = "lab"', "allowed_hosts"),
        ('state_dir = "~no-such-user/state"', "`state_dir` starts with a home folder that is unknown"),
        ("\n\nstate_dir = ", "line 3"),
    ],
)
def test_a_mistake_is_reported_with_the_file_and_its_cause(load, text, advice):
    with pytest.raises(StartupError, match=r"trunkline\.toml: ") as raised:
        load(text + "\n")
    assert advice in str(raised.value)


MANY_MISTAKES = """
prot = 1
memory_gb = 0
mcp_server_files = ["absent.json"]
[models.a]
sorce = "org/a"
context = "64k"
[models.b]
aliases = ["a"]
[upstreams.lab]
kind = "chat"
base_url = "lab"
[routes.auto]
models = ["served-by-lab"]
[mcp_servers.one]
[mcp_servers.two]
url = "nowhere"
[store]
retention_days = -1
"""


def test_every_error_is_named_at_once_and_none_that_only_follows_from_another(load):
    with pytest.raises(StartupError) as raised:
        load(MANY_MISTAKES)
    heading, *lines = str(raised.value).splitlines()
    causes = [
        "`prot`",
        "memory_gb",
        "`sorce`",
        "$.context",
        "`base_url` must",
        "`models` must",
        "retention_days",
    ]
    causes += ["[models.b] needs", "alias 'a'", "[mcp_servers.one]", "[mcp_servers.two]", "absent.json"]
    assert heading.endswith(f"trunkline.toml: {len(causes)} errors.")
    assert all(cause in line for cause, line in zip(causes, lines, strict=True)), lines


_KEYS = sorted({*Config.__struct_fields__, *ModelConfig.__struct_fields__, *UpstreamConfig.__struct_fields__})
_VALUES = st.recursive(
    st.sampled_from([0, 300, -1.5, True, "", "chat", "http://127.0.0.1/v1", [], ["a"]]),
    lambda values: st.dictionaries(st.sampled_from([*_KEYS, "a"]), values, max_size=3),
)


@given(st.dictionaries(st.sampled_from(Config.__struct_fields__), _VALUES, max_size=3))
def test_no_mistake_is_passed_over_in_silence(table):
    reader = TableReader()
    config = reader.read(table, Config)
    assert reader.errors or config == msgspec.convert(table, Config)


def test_the_users_file_is_read_and_never_the_working_directorys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for port, folder in enumerate([".", "xdg/trunkline", "home/.config/trunkline"], 1):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "trunkline.toml").write_text(f"host = '::'\nport = {port}")
    for folder, url in [
        (tmp_path / "xdg", "http://[::1]:2"),
        ("xdg", "http://[::1]:3"),
        ("", "http://[::1]:3"),
        (tmp_path / "absent", "http://127.0.0.1:8750"),
    ]:
        monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
        assert load_config(None).url == url
