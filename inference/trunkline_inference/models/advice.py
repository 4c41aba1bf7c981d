"""What to run in place of safetensors that are refused, for that model and on this machine."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trunkline_inference.models import engines
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.formats import is_mlx
from trunkline_inference.models.hardware import Device
from trunkline_runtime.config import default_config_file
from trunkline_runtime.errors import StartupError

_FORMATS = {Engine.EXLLAMAV3: ["EXL3"], Engine.EXLLAMAV2: ["EXL2", "4-bit GPTQ"]}
_VLLM = "vLLM (`vllm serve --port 8001 --enable-auto-tool-choice --tool-call-parser ...`)"
_UPSTREAM = """\
  [upstreams.other]
  kind = "chat"
  base_url = "http://127.0.0.1:8001/v1"
  models = ["*"]"""


@contextlib.contextmanager
def advising(config: Mapping[str, Any], gpus: Sequence[Device]) -> Iterator[None]:
    """Adds working alternatives to any StartupError that refuses the model of that config.json."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{error}\n{_advice(config, gpus)}") from error


def _advice(config: Mapping[str, Any], gpus: Sequence[Device]) -> str:
    bare = {key: value for key, value in config.items() if key != "quantization_config"}
    others = [name for engine, names in _FORMATS.items() if _runs(engine, bare, gpus) for name in names]
    formats = f"{', '.join(others)} or GGUF" if others else "GGUF"
    return (
        f"Use the model's {formats} version. Or serve {_server(config)}, and put that server in "
        f"{default_config_file()}, in place of this model (docs/upstreams.md):\n{_UPSTREAM}"
    )


def _runs(engine: Engine, config: dict[str, Any], gpus: Sequence[Device]) -> bool:
    for gpu in gpus:
        with contextlib.suppress(StartupError):
            engines.check_config(engine, config)
            engines.check_prerequisites(engine, gpu)
            return True
    return False


def _server(config: Mapping[str, Any]) -> str:
    match config.get("quantization_config"):
        case {"quant_method": "exl2" | "exl3"}:
            return f"its original weights with {_VLLM}"
    return "these weights " + (
        "on a Mac (`mlx_lm.server --port 8001`)" if is_mlx(config) else f"with {_VLLM}"
    )
