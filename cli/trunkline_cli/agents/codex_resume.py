"""`trunkline codex resume`. Codex ties a conversation to its provider, so another provider's is forked."""

import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from io import BufferedReader

from trunkline_cli.agents.launcher import options_in

_REFUSAL = re.compile(
    rb"(?P<id>[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})[^/\n]*: .*Cannot change this thread's model provider"
)
_OPTIONS_WITH_A_VALUE = {
    *("-a", "--ask-for-approval", "-C", "--cd", "-c", "--config", "-i", "--image", "-m", "--model"),
    *("-p", "--profile", "-s", "--sandbox", "--add-dir", "--disable", "--enable", "--env"),
    *("--local-provider", "--remote", "--remote-auth-token-env"),
}
_PICKERS_FLAGS = ("--all", "--include-non-interactive", "--last")


def is_resuming(args: Sequence[str]) -> bool:
    return [args[index] for index in _operands(args)[:1]] == ["resume"]


def resume_or_fork(codex: Sequence[str], args: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Runs Codex, and exits as it does. If it refuses the conversation, returns arguments that fork it."""
    process = subprocess.Popen([*codex, *args], env=environment, stderr=subprocess.PIPE)
    # The terminal sends Ctrl-C to Codex too.
    signal.signal(signal.SIGINT, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: process.send_signal(received))
    assert isinstance(process.stderr, BufferedReader)
    error = bytearray()
    relay = threading.Thread(target=_relay_until_error, args=(process.stderr, error), daemon=True)
    relay.start()
    status = process.wait()
    relay.join(timeout=1)  # a process that Codex has left behind may hold the pipe open
    if not (status and (refusal := _REFUSAL.search(error))):
        sys.stderr.buffer.write(error)
        sys.exit(status if status >= 0 else 128 - status)
    print("That conversation began with another provider, so Codex goes on in a copy.", file=sys.stderr)
    return forking(args, refusal["id"].decode())


def _relay_until_error(stderr: BufferedReader, error: bytearray) -> None:
    while chunk := stderr.read1():
        if error or b"Error:" in chunk:
            error += chunk
        else:
            sys.stderr.buffer.write(chunk)
            sys.stderr.flush()


def forking(args: Sequence[str], conversation: str) -> list[str]:
    command, *operands = _operands(args)
    # After --last, an operand is a prompt.
    named = [] if "--last" in args else operands[:1]
    rest = [arg for index, arg in enumerate(args) if index > command and index not in named]
    return [*args[:command], "fork", conversation, *(arg for arg in rest if arg not in _PICKERS_FLAGS)]


def _operands(args: Sequence[str]) -> list[int]:
    """The places of the words that are neither an option nor its value."""
    words = options_in(args)
    return [
        index
        for index, (before, word) in enumerate(zip(["", *words], words, strict=False))
        if not word.startswith("-") and before not in _OPTIONS_WITH_A_VALUE
    ]
