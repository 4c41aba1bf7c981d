"""What `serve` says and downloads before a model is loaded. Its GGUFs are junk, so no run gets further."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from bench.ports import free_port
from tests.cli.processes import TRUNKLINE, only_message, run, started
from tests.inference.models.fakes import write_nvidia_smi
from trunkline_cli.models.wanted import wanted_models
from trunkline_inference.models.sources import HubSource
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import StartupError


def serve(env, *args, **options):
    return run(["serve", f"--port={free_port()}", *args], env, **options)


def safetensors(**config):
    return {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"}


def test_the_command_line_loads_no_service(env):
    assert run(["--version"], env).stdout.startswith("trunkline 0.")
    code = "import sys, trunkline_cli.main, trunkline_cli.agents.codex; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "typer" in loaded
    assert not {"grpc", "fastapi", "huggingface_hub", "numpy", "torch"} & set(loaded)


def test_a_taken_port_is_found_before_the_hub_is_asked(env, hub):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run(["serve", "--model=org/repo", f"--port={port}"], env)
    assert f"Port {port} on 127.0.0.1 is taken" in only_message(result)
    assert hub.requests == []


def test_with_no_model_named_it_says_its_choice_first_and_a_refusal_is_one_message(env, hub, tmp_path):
    hub.refusal = (403, "")
    (tmp_path / "trunkline.toml").write_text("[models.planted]\nsource = 'org/repo'")
    result = serve(env, cwd=tmp_path)
    assert "trunkline.toml is not read" in result.stdout
    assert "-GGUF:Q4_K_M (about " in result.stdout
    assert "GB; engine: llama.cpp; device: " in result.stdout
    assert "refused the download with HTTP 403" in only_message(result)


@pytest.mark.parametrize(
    ("source", "refusal", "said"),
    [
        ("org/absent", None, "no such repository"),
        ("org/repo@absent", None, "no such branch"),
        ("org/repo", (401, "GatedRepo"), "HF_TOKEN"),
    ],
)
def test_the_hubs_reason_is_passed_on(env, hub, source, refusal, said):
    hub.refusal = refusal
    message = only_message(serve(env, f"--model={source}"))
    assert message.startswith(f"Cannot run {source}.")
    assert said in message


def test_an_unreachable_hub_is_one_line(env):
    result = serve(env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}, "--model=org/repo")
    assert "The connection to http://127.0.0.1" in only_message(result)
    assert len(result.stderr.splitlines()) == 1


def test_only_the_needed_files_are_downloaded_and_the_next_start_needs_no_network(env, hub):
    big = bytes(20_000_000)
    hub.branches["v2"] = {"m-Q4_K_M.gguf": b"a", "m-Q8_0.gguf": big, "mmproj-Q8_0.gguf": b"c", "x.py": b"d"}
    # The hub's library draws its bar off a terminal only when told to.
    first = serve(env | {"TQDM_POSITION": "-1"}, "--model=org/repo:Q8_0@v2", "--workers=2")
    assert first.stdout.startswith("Model: org/repo:Q8_0@v2 (20 MB, GGUF); engine: llama.cpp; device: ")
    assert "Downloading 20 MB" in first.stdout
    assert "20.0M/20.0M" in first.stderr
    assert sorted(hub.downloads) == ["m-Q8_0.gguf", "mmproj-Q8_0.gguf"]
    assert "m-Q8_0.gguf" in only_message(first)  # from the first worker, and from no one else

    hub.requests.clear()
    second = run(["inference", "--model=org/repo:Q8_0@v2", "--listen=127.0.0.1:0"], env)
    assert only_message(second) == only_message(first)
    assert hub.requests == []


def test_a_model_that_does_not_fit_is_not_downloaded(env, hub):
    hub.branches["main"] = {"m.gguf": b""}
    hub.claimed_sizes["m.gguf"] = 10**14
    assert "does not fit: its weights take 100000.0 GB" in only_message(serve(env, "--model=org/repo"))
    assert hub.downloads == []


def test_a_download_that_would_fill_the_disk_is_not_begun(env, hub):
    hub.branches["main"] = {"m.gguf": b""}
    hub.claimed_sizes["m.gguf"] = 10**14
    code = (
        "from trunkline_inference.models import hub, sources; source = sources.HubSource('org/repo'); "
        "hub.download(source, hub.list_files(source))"
    )
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "StartupError: The download needs 100000.0 GB, and the disk of" in result.stderr
    assert hub.downloads == []


def test_a_write_that_fails_during_the_download_is_one_message(env, hub):
    hub.branches["main"] = {"m.gguf": bytes(2_000_000)}
    limited = ["sh", "-c", 'ulimit -f 1000; exec "$@"', "sh", *TRUNKLINE]
    command = [*limited, "serve", "--model=org/repo", f"--port={free_port()}"]
    assert "Cannot write to" in only_message(subprocess.run(command, env=env, capture_output=True, text=True))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quantization_config": {"quant_method": "exl3"}}, "EXL3"),
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "mamba"),
    ],
)
def test_a_model_that_no_engine_runs_is_refused_before_its_weights(env, hub, config, named):
    hub.branches["main"] = safetensors(**config)
    assert named in only_message(serve(env, "--model=org/repo"))
    assert hub.downloads == ["config.json"]


def test_a_gguf_beside_a_gpu_says_that_it_runs_on_the_cpu(env, hub, programs):
    write_nvidia_smi(programs, 24000)
    hub.branches["main"] = {"m.gguf": b""}
    hub.claimed_sizes["m.gguf"] = 10**14
    result = serve(env | {"CUDA_VISIBLE_DEVICES": "0"}, "--model=org/repo")
    assert "will not use the NVIDIA Card 0: a GGUF runs on the CPU" in result.stdout


def test_a_signal_ends_a_download_at_once_and_leaves_no_partial_file(env, hub, tmp_path):
    hub.branches["main"] = {"m.gguf": b"the start"}
    hub.claimed_sizes["m.gguf"] = 10**8
    command = [*TRUNKLINE, "serve", "--model=org/repo", f"--port={free_port()}"]
    with started(command, env, tmp_path / "log") as process:
        assert hub.stalled.wait(60)
        process.send_signal(signal.SIGTERM)
        assert process.wait(10) != 0
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert not list((tmp_path / "hf").rglob("*.incomplete"))


def test_the_configuration_names_models_and_the_command_line_narrows_or_replaces_them():
    config = Config(
        models={
            "a": ModelConfig(source="org/a", context=1024),
            "b": ModelConfig(source="org/b", aliases=("bee",)),
            "remote": ModelConfig(workers="inference:8752"),
        }
    )

    def wanted(model=None, context=None):
        return [(m.name, m.source, m.settings.context) for m in wanted_models(config, model, context, print)]

    assert wanted() == [("a", HubSource("org/a"), 1024), ("b", HubSource("org/b"), None)]
    assert wanted("a", 512) == [("a", HubSource("org/a"), 512)]
    assert wanted("bee") == [("b", HubSource("org/b"), None)]
    assert wanted("org/c") == [("org/c", HubSource("org/c"), None)]
    with pytest.raises(StartupError, match="runs on workers elsewhere"):
        wanted("remote")


def test_every_source_that_is_wrong_is_named():
    config = Config(models={name: ModelConfig(source=f"./{name}.gguf") for name in ("gone", "lost")})
    with pytest.raises(StartupError, match=r"gone\.gguf.*\n.*lost\.gguf"):
        wanted_models(config, None, None, print)
