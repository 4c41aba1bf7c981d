"""`trunkline serve` for real: three processes and a small model."""

import contextlib
import os
import signal
import stat
from pathlib import Path

import openai
import psutil
import pytest

from bench.ports import free_port
from tests.cli.processes import TRUNKLINE, is_alive, started, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Shared, so that the model is quantized once."""
    path = tmp_path_factory.mktemp("serve") / "trunkline.toml"
    path.write_text("state_dir = 'state'")
    return path


@contextlib.contextmanager
def serving(config, folder, **variables):
    port, log = free_port(), folder / "log"
    command = [
        *TRUNKLINE,
        "serve",
        "--model",
        MODEL,
        f"--port={port}",
        f"--config={config}",
        "--context=1024",
    ]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"} | variables
    with started(command, env, log, cwd=folder) as process:
        wait_for(lambda: "Trunkline is ready" in log.read_text() or process.poll() is not None, seconds=240)
        assert f"codex --url http://127.0.0.1:{port}" in log.read_text()
        yield psutil.Process(process.pid), f"http://127.0.0.1:{port}/v1"
    assert "Traceback" not in log.read_text()


def services(parent):
    """Each runs as `python -P -m MODULE SOCKET_FOLDER COMMAND ...`."""
    return {child.cmdline()[5]: child for child in parent.children()}


def socket_folder(parent):
    return Path(services(parent)["edge"].cmdline()[4])


def ask(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        question = "What is the capital of France?"
        return client.responses.create(model=MODEL, input=question, temperature=0, max_output_tokens=16)


def answers_again(url):
    with contextlib.suppress(openai.APIError):
        return "Paris" in ask(url).output_text


def test_three_private_processes_answer_and_come_back_when_killed(config, tmp_path):
    too_long_for_a_socket = tmp_path / ("long" * 30)
    too_long_for_a_socket.mkdir()
    with serving(config, tmp_path, TMPDIR=str(too_long_for_a_socket)) as (parent, url):
        assert "Paris" in ask(url).output_text
        before, folder = services(parent), socket_folder(parent)
        assert set(before) == {"edge", "toolbroker", "inference"}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert [stat.filemode(path.stat().st_mode) for path in folder.iterdir()] == ["srw-------"] * 4
        assert not before["toolbroker"].net_connections() + before["inference"].net_connections()

        for service in before.values():
            service.kill()
        wait_for(lambda: not any(map(is_alive, before.values())))
        wait_for(lambda: answers_again(url))
        after = services(parent)
        assert set(after) == set(before)
    assert not any(map(is_alive, after.values()))
    assert not folder.exists()


def test_nothing_outlives_a_supervisor_that_is_killed(config, tmp_path):
    with serving(config, tmp_path) as (parent, _):
        descendants, folder = parent.children(recursive=True), socket_folder(parent)
        parent.kill()
        wait_for(lambda: not any(map(is_alive, descendants)), seconds=15)
    assert not folder.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_with_workers_elsewhere_it_starts_none_and_a_signal_stops_the_rest(env, tmp_path, number):
    config, log = tmp_path / "trunkline.toml", tmp_path / "log"
    config.write_text(f"[models.remote]\nworkers = 'unix:{tmp_path}/absent.sock'")
    # A project in the working directory must not shadow what the services import.
    (tmp_path / "grpc.py").write_text("raise SystemExit(9)")
    command = [*TRUNKLINE, "serve", f"--port={free_port()}", "--config=trunkline.toml"]
    with started(command, env, log, cwd=tmp_path) as process:
        wait_for(lambda: "Waiting for" in log.read_text() or process.poll() is not None)
        parent = psutil.Process(process.pid)
        wait_for(lambda: [child for child in parent.children() if "edge" in child.cmdline()])
        children, folder = services(parent), socket_folder(parent)
        assert set(children) == {"edge", "toolbroker"}
        process.send_signal(number)
        assert process.wait(15) == 0
    assert not any(map(is_alive, children.values()))
    assert not folder.exists()
    assert "Traceback" not in log.read_text()
