"""`pull`, `models` and `doctor`, with no server running."""

import re
import sys

import pytest

from bench.ports import free_port
from tests.cli.processes import only_message, run
from tests.edge.turn.server_tools import journal_server
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf
from tests.inference.models.fakes import write_program
from trunkline_cli.doctor import examine
from trunkline_runtime.errors import StartupError


def test_pull_downloads_all_parts_once_and_models_shows_them(env, hub, tmp_path):
    parts = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.branches["main"] = {part: part.encode().ljust(10**6) for part in parts} | {"m-Q4_K_M.gguf": b"other"}
    config = tmp_path / "trunkline.toml"
    config.write_text("[models.big]\nsource = 'org/repo:Q8_0'\n[models.small]\nsource = 'org/repo:Q4_K_M'")
    assert run(["pull", "big", f"--config={config}"], env).stdout.endswith(f"{parts[0]}\n")
    assert sorted(hub.downloads) == parts

    hub.requests.clear()
    url = f"--url=http://127.0.0.1:{free_port()}"
    listing = run(["models", url, f"--config={config}"], env).stdout
    assert re.search(r"big +org/repo:Q8_0 +2 MB\nsmall +org/repo:Q4_K_M +not downloaded\n", listing)
    assert "1 more on disk cannot run here" in listing  # its bytes are no GGUF
    assert hub.requests == []
    assert "No edge answers" in only_message(run(["unload", url], env))


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    write_tiny_gguf(tmp_path / "good.gguf")

    def doctor(text):
        (config := tmp_path / "trunkline.toml").write_text(f"state_dir = 'state'\n{text}")
        try:
            examine(config, None)
        except StartupError as error:
            print(error)
        return capsys.readouterr().out

    return doctor


def test_doctor_passes_a_sound_configuration(doctor):
    report = doctor("[models.good]\nsource = 'good.gguf'")
    assert re.search(r"ok +Model good: .* with a context of 512 tokens", report)
    assert report.endswith("No faults.\n")


def test_doctor_goes_on_after_each_fault_and_says_how_to_mend_it(doctor, tmp_path, hub):
    (tmp_path / "junk.gguf").write_text("junk" * 10)
    report = doctor(f"""
        models.junk.source = 'junk.gguf'
        models.long = {{ source = 'good.gguf', context = 4096 }}
        models.odd = {{ source = 'good.gguf', template_file = 'absent.jinja' }}
        models.far.workers = 'unix:{tmp_path}/absent'
        mcp_servers.quitter = {{ command = '{sys.executable}', args = ['-c', 'raise SystemExit(3)'] }}
        upstreams.lab = {{ kind = 'chat', base_url = 'http://127.0.0.1:{free_port()}', models = ['*'] }}
    """)
    faults = dict(re.findall(r"(?ms)^FAULT ([^:]+): (.*?)(?=^\S)", report))
    assert "is not a GGUF" in faults["Model junk"]
    assert "Lower `context` to the 512" in faults["Model long"]
    assert "absent.jinja" in faults["Model odd"]
    assert "Start `trunkline inference`" in faults["Model far"]
    assert "[mcp_servers.quitter]" in faults["MCP server quitter"]
    assert "[upstreams.lab]" in faults["Upstream lab"]
    assert report.endswith("Found 6 faults.\n")


@pytest.mark.parametrize(("tool", "words"), [("find", "has no tool 'find'"), ("tally", "needs 'count'")])
def test_doctor_checks_the_search_tool(doctor, tmp_path, tool, words):
    args = [journal_server.__file__, str(tmp_path / "journal")]
    report = doctor(f"""
        models.good.source = 'good.gguf'
        mcp_servers.one = {{ command = '{sys.executable}', args = {args} }}
        web_search = {{ server = 'one', tool = '{tool}' }}
    """)
    assert re.search(f"FAULT Web search: .*{words}", report)


def test_doctor_fails_on_a_broken_driver_and_a_mistyped_key(env, programs, tmp_path):
    write_program(programs, "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    (config := tmp_path / "trunkline.toml").write_text("idle_minute = 5")
    result = run(["doctor", f"--config={config}"], env | {"CUDA_VISIBLE_DEVICES": "0"})
    assert "Did you mean `idle_minutes`?" in result.stdout
    assert re.search(r"FAULT GPU: .*version mismatch", result.stdout)
    assert only_message(result) == "Found 2 faults.\n"


def test_pull_takes_a_projector_with_a_new_model_and_for_a_cached_one_only_when_asked(env, hub, tmp_path):
    names = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"]
    hub.branches["main"] = {name: name.encode() for name in names}

    def pull(setting, environment=env):
        hub.downloads.clear()
        (tmp_path / "t.toml").write_text(f"[models.m]\nsource = 'org/repo'\n{setting}")
        assert run(["pull", f"--config={tmp_path / 't.toml'}"], environment).returncode == 0
        return sorted(hub.downloads)

    assert pull("projector = false") == ["m-Q4_K_M.gguf"]
    assert pull("") == []
    assert pull("projector = true") == ["mmproj-F16.gguf"]
    assert pull("", env | {"HF_HUB_CACHE": str(tmp_path / "other")}) == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
