"""The real images, built and started by testcontainers. It needs a Docker engine, and minutes."""

import os
import shutil
import subprocess
import uuid

import openai
import pytest

from bench.ports import free_port
from tests.cli.processes import run, wait_for
from tests.deploy.files import CPU_FILES, ROOT
from tests.support.real_model import SMOLLM_135M
from trunkline_cli import edge_client
from trunkline_runtime.config import Config

CONFIG = """
[mcp_servers.fs]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-filesystem", "/workspace"]
startup_timeout_sec = 120
"""

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def url():
    if not shutil.which("docker") or subprocess.run(["docker", "version"], capture_output=True).returncode:
        pytest.skip("no Docker engine runs here")
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def stack(url, tmp_path_factory):
    from testcontainers.compose import DockerCompose

    (folder := tmp_path_factory.mktemp("compose")).chmod(0o755)
    (folder / "trunkline.toml").write_text(CONFIG)
    (folder / "scale.yml").write_text("services: { inference: { scale: 2 } }")
    with pytest.MonkeyPatch.context() as environment:
        environment.delenv("TRUNKLINE_API_KEY", raising=False)
        # Its own project, since the end removes the volumes.
        environment.setenv("COMPOSE_PROJECT_NAME", f"trunkline-test-{uuid.uuid4().hex[:8]}")
        environment.setenv("TRUNKLINE_CONFIG_DIR", str(folder))
        environment.setenv("TRUNKLINE_WORKSPACE", "workspace")
        environment.setenv("TRUNKLINE_MODEL", SMOLLM_135M)
        environment.setenv("TRUNKLINE_PORT", url.rpartition(":")[2])
        files = [*CPU_FILES, str(folder / "scale.yml")]
        with DockerCompose(ROOT, files, build=True, env_file=os.devnull) as compose:
            yield compose


def test_the_host_finds_the_key_and_gets_an_answer_from_one_of_two_workers(stack, url):
    assert SMOLLM_135M in run(["codex", "--url", url, "--print-config"], os.environ).stdout
    with openai.OpenAI(base_url=f"{url}/v1", api_key=edge_client.find_key(url, Config())) as client:
        question = "What is the capital of France?"
        answer = client.responses.create(
            model=SMOLLM_135M, input=question, temperature=0, max_output_tokens=8
        )
    assert "Paris" in answer.output_text
    log, _ = stack.get_logs("inference")
    assert (log.count("is loaded"), log.count("Quantizing")) == (2, 1)


def test_the_toolbroker_runs_npx_and_uvx_in_its_workspace_and_has_no_secret(stack, url):
    key = edge_client.find_key(url, Config())
    wait_for(lambda: b"read_text_file" in edge_client.get(f"{url}/mcp", key, use_proxy=False), seconds=150)
    checks = "uvx --version && touch /workspace/file && getent hosts host.docker.internal"
    secrets = "find /home /run /etc/trunkline -name api-key -o -name service-secret; "
    secrets += "printenv TRUNKLINE_API_KEY TRUNKLINE_SERVICE_SECRET"
    script = f"{{ {checks}; }} >&2 && id -u; {secrets}; true"
    output, _, _ = stack.exec_in_container(["sh", "-c", script], "toolbroker")
    assert output == "10001\n"
