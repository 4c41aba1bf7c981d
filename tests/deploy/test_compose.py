"""The compose file's own commands and health checks, run as plain processes. No Docker is involved."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import yaml

from tests.cli.processes import TRUNKLINE, free_port, started, wait_for

ROOT = Path(__file__).parents[2]
COMPOSE = (ROOT / "docker-compose.yml").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_services(text, **variables):
    filled = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda use: variables.get(use[1], use[2]), text)
    return yaml.safe_load(filled)["services"]


def stage(service):
    """The part of its Dockerfile that makes the service's image."""
    stages = re.split(r"^(?=FROM )", (ROOT / service["build"]["dockerfile"]).read_text(), flags=re.M)[1:]
    target = service["build"].get("target")
    return next(text for text in stages if not target or text.splitlines()[0].endswith(f" AS {target}"))


def test_only_the_edge_is_published_and_only_on_loopback():
    ports = {name: service.get("ports") for name, service in load_services(COMPOSE).items()}
    assert ports == {"edge": ["127.0.0.1:8750:8750"], "toolbroker": None, "inference": None}


@pytest.mark.parametrize(
    ("name", "target"), [("edge", None), ("toolbroker", None), ("inference", "gpu"), ("inference", "cpu")]
)
def test_each_image_runs_as_a_user_who_owns_its_volumes(name, target):
    service = load_services(COMPOSE)[name]
    service["build"]["target"] = target
    _, as_user = stage(service).split("\nUSER 10001\n")
    assert "USER" not in as_user
    for volume in service["volumes"]:
        assert re.search(rf"^RUN mkdir .* {volume.partition(':')[2]}( |$)", as_user, flags=re.M)


def test_the_services_start_find_each_other_and_answer_over_tcp(tmp_path):
    ports = {port: free_port() for port in ("8750", "8751", "8752")}
    on_loopback = re.sub(r"(0\.0\.0\.0|toolbroker(?=:\d)|inference(?=:\d))", "127.0.0.1", COMPOSE)
    services = load_services(
        re.sub(r"875\d", lambda port: str(ports[port[0]]), on_loopback), TRUNKLINE_MODEL=MODEL
    )
    # Docker would keep the edge's wildcard address private. Here it is on loopback, so it is given a key.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "TRUNKLINE_API_KEY": "the-key"}
    config = tmp_path / "trunkline.toml"
    config.write_text("state_dir = 'state'")

    def is_healthy(service):
        _, _, *args = service["healthcheck"]["test"]
        return subprocess.run([sys.executable, *args], capture_output=True).returncode == 0

    assert not any(map(is_healthy, services.values()))
    with contextlib.ExitStack() as stack:
        processes = []
        for name, service in services.items():
            _, *entry = json.loads(re.search(r"^ENTRYPOINT (.*)", stage(service), flags=re.M)[1])
            command = [*TRUNKLINE, *entry, *service["command"], f"--config={config}"]
            processes.append(stack.enter_context(started(command, env, tmp_path / name)))

        def all_are_healthy():
            assert all(process.poll() is None for process in processes)
            return all(map(is_healthy, services.values()))

        wait_for(all_are_healthy, seconds=240)
        client = stack.enter_context(
            openai.OpenAI(base_url=f"http://127.0.0.1:{ports['8750']}/v1", api_key="the-key")
        )
        question = "What is the capital of France?"
        answer = client.responses.create(model=MODEL, input=question, temperature=0, max_output_tokens=16)
        assert "Paris" in answer.output_text
    assert (tmp_path / "state/service-secret").exists()
