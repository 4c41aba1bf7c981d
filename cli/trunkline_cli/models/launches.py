"""Describes a model whose files are downloaded and checked, and which is ready to load."""

from dataclasses import dataclass

import msgspec

from trunkline_inference.models.engines import Engine
from trunkline_inference.models.placement import Demand
from trunkline_protos.inference_pb2 import DescribeResponse
from trunkline_runtime.config import ModelConfig


class Launch(msgspec.Struct, frozen=True):
    """What a worker needs to load a model. `serve` passes it as JSON, so nothing is decided twice."""

    name: str
    path: str  # llama.cpp's worker quantizes a folder first
    engine: Engine
    settings: ModelConfig
    projector: str | None = None
    drafter: str | None = None  # its folder or GGUF
    embeds: bool = False


@dataclass(frozen=True)
class PreparedModel:
    """A model's launch settings, with the memory and devices that it needs."""

    launch: Launch
    demand: Demand
    weight_bytes: int
    expected_description: DescribeResponse  # for the catalog, while the model is not loaded
    store: str = ""  # where it was found, if nobody has configured it
