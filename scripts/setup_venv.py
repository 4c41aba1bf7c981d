"""Makes .venv and installs the project in it, unless it already holds what is asked for."""

import argparse
import ast
import contextlib
import fcntl
import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
RECORD = VENV / "trunkline-setup.json"
LOG = VENV / "trunkline-setup.log"
CUDA_BUILD = "trunkline_inference.backends.llama_cpp.cuda_build"
PIP = [PYTHON, "-I", "-m", "pip", "--disable-pip-version-check"]
# uv does not read pip's settings. These say where packages come from, with the separator of uv's list.
UV_VARIABLES = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "constraint": ("UV_CONSTRAINT", " "),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "client-cert": ("SSL_CLIENT_CERT", " "),
    "proxy": ("ALL_PROXY", " "),
}
FAILURE_LINES = 25


def digest_inputs() -> str:
    """Covers what an editable install does not follow by itself."""
    protos = [*ROOT.glob("protos/*.py"), *ROOT.glob("protos/**/*.proto")]
    files = [ROOT / "pyproject.toml", ROOT / "constraints.txt", *sorted(protos)]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def read_record() -> dict:
    try:
        return json.loads(RECORD.read_text())
    except (OSError, ValueError):
        return {}


def create_venv(title: str) -> None:
    if importlib.util.find_spec("ensurepip") is None:
        package = "python{}.{}-venv".format(*sys.version_info)
        sys.exit(f"trunkline: This Python cannot make virtual environments. Install {package} or its like.")
    python = Path(sys.executable).resolve()  # may be reached through the very folder that is replaced
    for folder in ("bin", "lib"):
        shutil.rmtree(VENV / folder, ignore_errors=True)
    require(title, [python, "-I", "-m", "venv", VENV])


def pip_settings() -> dict[str, str]:
    """What `pip install` would take from its files and variables. A later section wins."""
    listed = subprocess.run([*PIP, "config", "list"], capture_output=True, text=True).stdout
    return {
        key: ast.literal_eval(value)
        for section in ("global", "install", ":env:")
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listed, re.MULTILINE)
    }


def install(title: str, extras: list[str], pins: list[str]) -> None:
    settings = pip_settings()
    # As pip does, it trusts the system's certificates, and takes the best version from any index.
    variables = {"UV_SYSTEM_CERTS": "true", "UV_INDEX_STRATEGY": "unsafe-best-match"} | {
        variable: separator.join(settings[key].split())
        for key, (variable, separator) in UV_VARIABLES.items()
        if settings.get(key)
    }
    # Reinstalling generates the gRPC stubs. Without bytecode, a Python that writes none would start slowly.
    options = [f"--python={PYTHON}", "--reinstall-package=trunkline", "--compile-bytecode"]
    options += ["--no-index"] if settings.get("no-index", "").lower() in ("1", "true", "yes", "on") else []
    environment = variables | os.environ
    # A --constraint would replace the user's own.
    environment["UV_CONSTRAINT"] = f"constraints.txt {environment.get('UV_CONSTRAINT', '')}".strip()
    project = f".[{','.join(extras)}]" if extras else "."
    command = [PYTHON, "-I", "-m", "uv", "pip", "install", *options, *pins, "--editable", project]
    require(title, command, environment)


def install_llama_cpp_cuda() -> None:
    """A failure leaves the CPU's build, which still serves, and is tried again next time."""
    if read_record().get("llama_cpp_cuda"):
        return
    if step("Installing llama.cpp's CUDA build", [PYTHON, "-I", "-m", CUDA_BUILD]):
        RECORD.write_text(json.dumps({**read_record(), "llama_cpp_cuda": True}))


def require(title: str, command: list, environment: dict[str, str] | None = None) -> None:
    if not step(title, command, environment):
        sys.exit("trunkline: The set-up failed, for the reason above. Run the same command to try again.")


def step(title: str, command: list, environment: dict[str, str] | None = None) -> bool:
    """Runs a command behind one line, and returns whether it worked. If not, shows the end of its output."""
    started = time.monotonic()
    print(f"{title} ...", end="", flush=True)
    with (
        LOG.open("w") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            latest = "".join(last_lines(1)).strip()
            redraw(f"{title} ... {time.monotonic() - started:.0f} s  {latest}")
    redraw(f"{title} ...")
    print(" failed:" if process.returncode else f" {time.monotonic() - started:.0f} s", flush=True)
    if process.returncode:
        print(*last_lines(FAILURE_LINES), f"All of it is in {LOG}", sep="\n", flush=True)
    return not process.returncode


def last_lines(count: int) -> list[str]:
    return LOG.read_text(errors="replace").splitlines()[-count:]


def redraw(line: str) -> None:
    if sys.stdout.isatty():
        print(f"\r\033[K{line[: shutil.get_terminal_size().columns - 1]}", end="", flush=True)


def set_up(extras: list[str], pins: list[str]) -> None:
    record = read_record()
    # An environment names its own path, so it survives neither a move nor the loss of its Python.
    is_usable = (
        PYTHON.exists() and (VENV / "bin" / "pip").exists() and record.get("root", str(ROOT)) == str(ROOT)
    )
    wanted = {
        "root": str(ROOT),
        "inputs": digest_inputs(),
        # What was installed stays installed, so that scripts/run and scripts/test do not take turns.
        "extras": sorted({*extras, *record.get("extras", [])}),
        "pins": sorted(pins) or record.get("pins", []),
    }
    if is_usable and wanted.items() <= record.items():
        return
    print(f"Setting up {VENV}", flush=True)
    RECORD.write_text(json.dumps({**record, "inputs": None}))
    if not is_usable:
        create_venv("[1/3] Making the environment")
    first, total = (1, 2) if is_usable else (2, 3)
    require(f"[{first}/{total}] Getting uv", [*PIP, "install", "--constraint=constraints.txt", "uv"])
    install(f"[{total}/{total}] Installing the packages", wanted["extras"], wanted["pins"])
    RECORD.write_text(json.dumps(wanted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extra", action="append", default=[], help="an extra of pyproject.toml")
    parser.add_argument("--pin", action="append", default=[], help="a requirement, such as numpy==2.4.6")
    parser.add_argument(
        "--llama-cpp-cuda", action="store_true", help="also llama.cpp's build for NVIDIA GPUs"
    )
    args = parser.parse_args()
    try:
        VENV.mkdir(exist_ok=True)
        with (VENV / "trunkline-setup.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            set_up(args.extra, args.pin)
            if args.llama_cpp_cuda:
                install_llama_cpp_cuda()
    except OSError as error:
        sys.exit(f"trunkline: Cannot set up {VENV}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
