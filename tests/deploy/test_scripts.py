"""scripts/run in a copy of the checkout, whose uv only records what it is asked to install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.inference.models.fakes import write_nvidia_smi, write_program

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    for folder in ("scripts", "protos"):
        shutil.copytree(ROOT / folder, root / folder)
    for file in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / file, root)
    programs = root / ".venv/bin"
    programs.mkdir(parents=True)
    said = 'seq 200; echo "index $UV_INDEX_URL, links $UV_FIND_LINKS, constraints $UV_CONSTRAINT"'
    uv = f'echo "$*" >>"{root}/installs"; {said}; sleep "${{INSTALL_SECONDS:-0}}"; exit "${{UV_EXIT:-0}}"'
    pip = '[ "$5" != config ] || printenv SETTINGS; exit'
    cuda_build = f'echo "$*" >>"{root}/installs"; exit "$CUDA_BUILD_STATUS"'
    other = f'exec "{sys.executable}" "$@"'
    cases = f"pip) {pip} ;; uv) {uv} ;; *.cuda_build) {cuda_build} ;;"
    write_program(programs, "python", f"case $3 in {cases} esac\n{other}")
    write_program(programs, "pip", "")
    write_program(programs, "trunkline", 'printf "%s|" "$PWD" "$@"')
    (root / "installs").touch()
    return root


def start(checkout, *args, **variables):
    path = f"{checkout.parent}/bin:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "0"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([checkout / "scripts/run", *args], cwd=checkout.parent, env=env, **pipes)


def run(checkout, *args, **variables):
    return start(checkout, *args, **variables).communicate()


def installs(checkout):
    return (checkout / "installs").read_text().splitlines()


def test_two_runs_at_once_install_once_and_keep_standard_output_and_the_directory(checkout):
    runs = [start(checkout, "explain", "a b", INSTALL_SECONDS="0.3") for _ in range(2)]
    assert [process.communicate()[0] for process in runs] == [f"{checkout.parent}|explain|a b|"] * 2
    assert len(installs(checkout)) == 1


@pytest.mark.parametrize(
    "file", ["pyproject.toml", "constraints.txt", "protos/trunkline_protos/inference.proto"]
)
def test_a_changed_input_installs_again(checkout, file):
    run(checkout)
    with (checkout / file).open("a") as changed:
        changed.write("\n")
    run(checkout)
    run(checkout)
    assert len(installs(checkout)) == 2


def test_a_failed_install_runs_nothing_and_is_tried_again(checkout):
    output, errors = run(checkout, UV_EXIT="1")
    assert output == ""
    assert "Installing the packages ... failed:" in errors and "\n200\n" in errors
    assert run(checkout)[0]
    assert len(installs(checkout)) == 2


def test_an_install_shows_its_steps_and_takes_its_packages_from_where_pip_would(checkout, monkeypatch):
    for name in ("UV_INDEX_URL", "UV_FIND_LINKS", "UV_CONSTRAINT"):
        monkeypatch.delenv(name, raising=False)
    settings = [
        ":env:.index-url='near'",
        "global.index-url='far'",
        "install.find-links='a\\nb'",
        "global.constraint='own'",
    ]
    _, errors = run(checkout, SETTINGS="\n".join(settings))
    assert [line.partition(" ...")[0] for line in errors.splitlines()[1:]] == [
        "[1/2] Getting uv",
        "[2/2] Installing the packages",
    ]
    log = (checkout / ".venv/trunkline-setup.log").read_text()
    assert "index near, links a,b, constraints constraints.txt own" in log


def test_an_engine_is_installed_only_once_trunkline_asks_for_it(checkout):
    write_nvidia_smi(checkout.parent / "bin", 24000)
    write_program(checkout / ".venv/bin", "trunkline", '[ -z "$2" ] || "$TRUNKLINE_SETUP" --extra "$2"')
    for args in (["serve"], ["serve", "exllamav3"], ["serve", "exllamav3"], ["codex"]):
        run(checkout, *args)
    assert [line.split()[-1] for line in installs(checkout)] == [".", ".[exllamav3]"]


def test_llama_cpps_cuda_build_is_tried_until_it_is_installed_and_a_failure_stops_nothing(checkout):
    command = [checkout / "scripts/setup", "--llama-cpp-cuda"]
    for status in "100":
        subprocess.run(command, env=os.environ | {"CUDA_BUILD_STATUS": status}, check=True)
        run(checkout)
    assert [line.split()[-1].rpartition(".")[2] for line in installs(checkout)] == ["", *["cuda_build"] * 2]


def test_an_old_python_is_named(checkout):
    shutil.rmtree(checkout / ".venv")
    programs = checkout.parent / "bin"
    write_program(programs, "python3", '[ "$1" = --version ] && echo Python 3.9.2')
    for tool in ("dirname", "readlink"):
        (programs / tool).symlink_to(shutil.which(tool))
    output, errors = run(checkout, PATH=str(programs))
    assert (output, errors) == (
        "",
        "trunkline: Python 3.11 or newer is needed, and the PATH has Python 3.9.2.\n",
    )
