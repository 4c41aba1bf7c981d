"""Runs checks, and keeps their outcomes. One that fails does not stop the next."""

import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Skipped(Exception):
    """A check cannot run here, for the reason given."""


class Inapplicable(Skipped):
    """A check is for hardware or a build that this machine lacks, which leaves the run complete."""


class Report:
    """The file is written after each check, so that a run which is cut off leaves what it had."""

    def __init__(self, machine: str, path: Path | None) -> None:
        self._machine = machine
        self._path = path
        self._checks: dict[str, dict[str, Any]] = {}
        print(machine, flush=True)

    @property
    def verdict(self) -> str:
        outcomes = {check["outcome"] for check in self._checks.values()}
        return "FAILED" if "FAIL" in outcomes else "INCOMPLETE" if "skip" in outcomes else "PASSED"

    def attempt(self, name: str, check: Callable[[], object]) -> None:
        start = time.monotonic()
        try:
            outcome, result = "ok", check()
        except Skipped as reason:
            outcome, result = "n/a" if isinstance(reason, Inapplicable) else "skip", str(reason)
        except Exception:
            outcome, result = "FAIL", traceback.format_exc(limit=-4)
        seconds = round(time.monotonic() - start)
        self._checks[name] = {"outcome": outcome, "seconds": seconds, "result": result}
        text = result if isinstance(result, str) else json.dumps(result)
        print(f"{outcome:4} {name} ({seconds} s): {text}", flush=True)
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps({"machine": self._machine, "checks": self._checks}, indent=2))
