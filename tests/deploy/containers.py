"""A compose service as a plain process. Folders stand in for volumes, and a loopback address for its own."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.cli.processes import TRUNKLINE, started
from tests.deploy.files import entrypoint, mounts


@dataclass
class Container:
    service: dict
    root: Path
    address: str
    ports: dict  # a free one for each of the file's
    variables: dict  # what its `env_file` would hold

    def mount(self, volumes):
        for target, source in mounts(self.service).items():
            (folder := volumes / source).mkdir(parents=True, exist_ok=True)
            (link := self.root / target.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)

    @property
    def env(self):
        image = {"PATH": os.environ["PATH"], "HOME": f"{self.root}/home/trunkline"}
        return image | {"HF_HUB_DISABLE_TELEMETRY": "1"} | self.variables | self.service["environment"]

    @property
    def log(self):
        return self.root / "log"

    def started(self):
        build = self.service["build"]
        args = [*entrypoint(build["dockerfile"], build.get("target")), *self.service["command"]]
        return started([*TRUNKLINE, *map(self._localized, args)], self.env, self.log, cwd=self.root)

    def is_healthy(self):
        _, _, *args = self.service["healthcheck"]["test"]
        check = [sys.executable, *map(self._localized, args)]
        return subprocess.run(check, env=self.env, capture_output=True).returncode == 0

    def _localized(self, arg):
        # The edge keeps its wildcard, since that is why it makes a key.
        arg = re.sub(r"(0\.0\.0\.0|127\.0\.0\.1)(?=:)|(?<=--metrics-host=)0\.0\.0\.0", self.address, arg)
        arg = re.sub(r"\b[89]75\d\b", lambda port: str(self.ports[port[0]]), arg)
        return re.sub(r"(?<=[=:])(?=/(etc|run)/)", str(self.root), arg)
