"""Gives each worker a device, and refuses weights that cannot fit there."""

from trunkline_inference.models.engines import Engine
from trunkline_inference.models.hardware import Device, Hardware
from trunkline_inference.models.sizes import format_size
from trunkline_runtime.errors import StartupError


class Placement:
    """A worker takes a GPU for itself, since its cache grows into the memory that the weights leave."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._free_gpus = list(hardware.gpus)
        self._host_bytes = 0

    def assign(self, engine: Engine, workers: int) -> list[Device]:
        if engine is Engine.LLAMA_CPP:
            return [self._hardware.host] * workers
        if workers > len(self._free_gpus):
            raise StartupError(
                f"Each ExLlamaV2 worker needs a GPU of its own, and there are more workers than GPUs "
                f"({len(self._hardware.gpus)}). One worker already serves many clients at once."
            )
        return [self._free_gpus.pop(0) for _ in range(workers)]

    def reserve(self, devices: list[Device], weight_bytes: int) -> None:
        # On the host, a model's workers map the same file, so its weights count once.
        for device in set(devices):
            taken = self._host_bytes if device == self._hardware.host else 0
            if device.memory is not None and weight_bytes > device.memory - taken:
                raise StartupError(
                    f"It does not fit: its weights take {format_size(weight_bytes)}, and the memory "
                    f"available to the {device.name} is {format_size(device.memory - taken)}. "
                    "Choose a smaller model or quantization."
                )
        if self._hardware.host in devices:
            self._host_bytes += weight_bytes
