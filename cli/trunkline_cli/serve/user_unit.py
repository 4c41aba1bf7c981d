"""`trunkline service`: a systemd unit of the user's own, which starts the server at each login."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NoReturn

from trunkline_cli import server_records
from trunkline_cli.printing import say
from trunkline_cli.serve import lifecycle
from trunkline_runtime.config import default_config_file, load_config, xdg_folder
from trunkline_runtime.config.variables import named_variables
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import replace_privately

NAME = "trunkline.service"

# A unit does not get the shell's environment. These say where programs and files are, and hold no secret.
_COPIED_VARIABLES = (
    "PATH",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "CUDA_VISIBLE_DEVICES",
    "OLLAMA_MODELS",
    "LMSTUDIO_HOME",
)
# The server needs these too, but they may hold a secret, as an address's password is.
_PRIVATE_VARIABLES = (API_KEY.variable, "HF_TOKEN", "HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_HEADER = (
    "# Written by `trunkline service install`, which replaces it. Change it with `systemctl --user edit`."
)
_UNIT = """\
{header}
[Unit]
Description=Trunkline
# A wrong configuration ends in a failed unit, not in restarts for ever.
StartLimitIntervalSec=600
StartLimitBurst=5

[Service]
ExecStart={serve}
ExecReload={reload} --pid=${{MAINPID}}
{environment}
Environment={unit_variable}=%n
EnvironmentFile=-{secrets}
Restart=on-failure
RestartSec=10
# `serve` replaces a service that is stuck, and systemd replaces `serve`.
NotifyAccess=main
# SIGTERM goes to `serve` alone, which drains its services and lets the workers save their conversations.
KillMode=mixed
TimeoutSec=180
# `serve` restarts a worker that the kernel has killed for memory.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _unit_file() -> Path:
    return xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd" / "user" / NAME


def _secrets_file() -> Path:
    return default_config_file().with_name("trunkline.env")


def is_installed() -> bool:
    return _unit_file().exists()


def _literal(text: str) -> str:
    """Escapes systemd's specifiers."""
    if not text.isprintable():
        raise StartupError(f"{text!r} cannot stand in a systemd unit.")
    return text.replace("%", "%%")


def _quoted(word: str) -> str:
    """See "Quoting" in systemd.syntax(7)."""
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", _literal(word)))


def _command(*args: str) -> str:
    script = os.environ.get(lifecycle.COMMAND_VARIABLE)
    program, *words = (script, *args) if script else (*lifecycle.TRUNKLINE, *args)
    # systemd expands variables in the arguments, but not in the program's path.
    return " ".join([_quoted(program), *(_quoted(word).replace("$", "$$") for word in words)])


def unit_text(config_file: Path | None) -> str:
    copied = [f"{name}={os.environ[name]}" for name in _COPIED_VARIABLES if name in os.environ]
    return _UNIT.format(
        header=_HEADER,
        serve=_command("serve", *([f"--config={config_file.absolute()}"] if config_file else [])),
        reload=_command("reload"),
        environment="\n".join(f"Environment={_quoted(assignment)}" for assignment in copied),
        unit_variable=lifecycle.UNIT_VARIABLE,
        secrets=_literal(str(_secrets_file())),
    )


def install(config_file: Path | None) -> None:
    config, text = load_config(config_file), unit_text(config_file)
    _check_ours()
    if not any(server.unit for server in server_records.running(server_records.Choice(config.port))):
        server_records.check_free(config.port)
    _systemctl("daemon-reload")  # without a user's systemd this fails, and no file is left behind
    try:
        _unit_file().parent.mkdir(parents=True, exist_ok=True)
        replace_privately(_unit_file(), text.encode())
    except OSError as error:
        raise StartupError(f"Cannot write {_unit_file()}: {error.strerror}.") from error
    _systemctl("enable", NAME)
    _systemctl("restart", NAME)
    say(f"Installed {_unit_file()}. The server is starting, and will at each login.")
    say("`trunkline status` and `trunkline logs` show how it goes.")
    say("To keep it running while you are logged out, run `loginctl enable-linger`.")
    if secrets := named_variables(config) | {
        name for name in os.environ if name.upper() in _PRIVATE_VARIABLES
    }:
        say(
            f"It does not get this shell's {', '.join(sorted(secrets))}. Write each as NAME=VALUE in "
            f"{_secrets_file()}, with mode 600, and run `systemctl --user restart {NAME}`."
        )


def uninstall() -> None:
    if not is_installed():
        say("No unit is installed.")
        return
    _check_ours()
    _systemctl("disable", "--now", NAME)
    _unit_file().unlink()
    _systemctl("daemon-reload")
    say(f"Stopped the server, and removed {_unit_file()}.")


def _check_ours() -> None:
    if is_installed() and not _unit_file().read_bytes().startswith(_HEADER.encode()):
        raise StartupError(f"{_unit_file()} was not written by this command. Move it away first.")


def show_journal(num_lines: int, *, follows: bool) -> NoReturn:
    program = _find("journalctl")
    options = [f"--user-unit={NAME}", f"--lines={num_lines}", "--output=cat", "--no-pager"]
    os.execv(program, [program, *options, *(["--follow"] if follows else [])])


def _find(name: str) -> str:
    if not (program := shutil.which(name)):
        raise StartupError(f"{name} is not on the PATH. Without systemd, use `trunkline serve --detach`.")
    return program


def _systemctl(*args: str) -> None:
    command = [_find("systemctl"), "--user", *args]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise StartupError(
            f"`systemctl --user {' '.join(args)}` failed: {result.stderr.strip()}\n"
            "Without systemd, use `trunkline serve --detach`."
        )
