"""Runs the real command, and watches its processes."""

import contextlib
import subprocess
import sys
import time

import psutil

TRUNKLINE = [sys.executable, "-P", "-m", "trunkline_cli"]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run(args, env, **options):
    return subprocess.run(
        [*TRUNKLINE, *args], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )


def only_message(result):
    """The one error of a run that failed clearly."""
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    [_, message] = f"\n{result.stderr}".split("\ntrunkline: ")
    return message


@contextlib.contextmanager
def started(command, env, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
        print(log.read_text())
