"""Prepares models in a child process of a running `serve`, so that it can be stopped at any point."""

import asyncio
import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from trunkline_cli.models.launches import PreparedModel
from trunkline_cli.models.wanted import WantedModel
from trunkline_cli.printing import Say, say
from trunkline_inference.models.hardware import Hardware
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError

_T = TypeVar("_T", covariant=True)


class _Work(Protocol[_T]):
    def run(self) -> _T: ...


@dataclass(frozen=True)
class Job:
    wanted: Sequence[WantedModel]
    workers: int
    config: Config
    # These two describe the machine as it is with no model loaded.
    hardware: Hardware
    reclaimable_bytes: int

    def run(self) -> list[PreparedModel]:
        """Raises StartupError, which names every model that cannot run."""
        from trunkline_cli.models.preparation import prepare

        return prepare(self.wanted, self.workers, self.config, say, self.hardware, self.reclaimable_bytes)


async def run_apart(job: _Work[_T], tell: Say, environment: Mapping[str, str] | None = None) -> _T:
    with tempfile.TemporaryFile() as result:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__, str(result.fileno())),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[result.fileno()],
            env=environment,
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps(job))
            async for line in process.stdout:
                tell(line.decode(errors="replace").rstrip())
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            raise
        finally:
            await process.wait()
        if process.returncode:
            raise StartupError("The models could not be prepared. The server's log has the cause.")
        result.seek(0)
        outcome: _T | StartupError = pickle.load(result)
    if isinstance(outcome, StartupError):
        raise outcome
    return outcome


def _outcome(job: _Work[_T]) -> _T | StartupError:
    try:
        return job.run()
    except StartupError as error:
        return error


if __name__ == "__main__":
    with os.fdopen(int(sys.argv[1]), "wb") as file, contextlib.suppress(KeyboardInterrupt):
        pickle.dump(_outcome(pickle.load(sys.stdin.buffer)), file)
