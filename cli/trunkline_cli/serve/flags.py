"""What `trunkline serve` was asked to run: its flags, which win over the configuration at each reload too."""

from dataclasses import dataclass
from pathlib import Path

from trunkline_runtime.config import Config, load_config


@dataclass(frozen=True)
class ServeFlags:
    config: Path | None = None
    model: str | None = None
    host: str | None = None
    port: int | None = None
    workers: int = 1
    context: int | None = None

    def load_config(self) -> Config:
        return load_config(self.config).listening_at(self.host, self.port)

    def arguments(self) -> list[str]:
        return [f"--{name}={value}" for name, value in vars(self).items() if value is not None]
