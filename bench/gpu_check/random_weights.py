"""Random matrices in each weight format. Each comes as its stored tensors and a function that gives the
[outputs, inputs] matrix which they stand for. They lie on torch's default device.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Matrix = tuple[dict[str, Tensor], Callable[[], Tensor]]

GPTQ_GROUP = 128
_EXL2_GROUP = 32
_EXL2_BITS = (8, 6, 5, 4, 3, 2)


def pack(values: Tensor, bits: int) -> Tensor:
    """Each column as one little-endian stream of bits, in 32-bit words."""
    runs = values.reshape(-1, 32, values.shape[1]).long()
    words = torch.zeros((len(runs), bits + 1, runs.shape[2]), dtype=torch.long)
    for index in range(32):
        word, shift = divmod(index * bits, 32)
        words[:, word] |= runs[:, index] << shift
        words[:, word + 1] |= runs[:, index] >> (32 - shift)
    return words[:, :bits].flatten(0, 1).int()


def _pack_rows(values: Tensor) -> Tensor:
    return pack(values.T, 4).T.contiguous()


def fp16(width: int, height: int) -> Matrix:
    weight = (torch.randn(width, height) * height**-0.5).half()
    return {"weight": weight}, lambda: weight


def gptq(
    width: int, height: int, *, act_order: bool = False, true_zeros: bool = False, group: int = GPTQ_GROUP
) -> Matrix:
    groups = torch.arange(height) // group
    shape = (int(groups[-1]) + 1, width)
    if act_order:
        # The same for all matrices of one height, as for those that share an input.
        groups = groups[torch.arange(height) * 37 % height]
    codes = torch.randint(1, 16, (height, width), dtype=torch.uint8)
    zeros = torch.randint(7, 10, shape)
    scales = ((0.5 + torch.rand(shape)) / (4.5 * height**0.5)).half()
    tensors = {
        "qweight": pack(codes, 4),
        "qzeros": _pack_rows(zeros if true_zeros else zeros - 1),
        "scales": scales,
        "g_idx": groups.int(),
    }
    return tensors, lambda: ((codes - zeros[groups]) * scales[groups].float()).T


def exl2(width: int, height: int, groups: Sequence[tuple[int, int]] = ()) -> Matrix:
    """Over shuffled inputs, `groups` of (bits, rows), widest first. By default, some of every bit width."""
    padded = width + -width % 32
    every = sorted(itertools.islice(itertools.cycle(_EXL2_BITS), height // _EXL2_GROUP), reverse=True)
    groups = groups or [(each, _EXL2_GROUP) for each in every]
    bits = [each for each, _ in groups]
    codes = [torch.randint(1, 1 << each, (rows, padded)) for each, rows in groups]
    levels = torch.randint(10, 16, (len(bits), padded))
    largest = torch.tensor([5 / (1 << each) / height**0.5 for each in bits]).half()
    stored_row = torch.randperm(height)
    starts = itertools.accumulate((each * rows // 32 for each, rows in groups), initial=0)
    tensors = {
        "q_weight": torch.cat([pack(group, each) for group, each in zip(codes, bits, strict=True)]),
        "q_invperm": stored_row.int(),
        "q_scale": _pack_rows(levels),
        "q_scale_max": largest,
        "q_groups": torch.tensor(list(zip(bits, starts, strict=False))).flatten().short(),
    }

    def dense() -> Tensor:
        scales = (levels + 1) ** 2 * (largest / 256).float()[:, None]
        pieces = [(c - (1 << b - 1)) * scale for c, b, scale in zip(codes, bits, scales, strict=True)]
        return torch.cat(pieces)[stored_row, :width].T

    return tensors, dense


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GPTQ_GROUP}

# By name: what makes a matrix, and the `quantization_config` that announces it.
FORMATS: dict[str, tuple[Callable[[int, int], Matrix], dict[str, object] | None]] = {
    "FP16": (fp16, None),
    "GPTQ": (gptq, _GPTQ),
    "GPTQ act-order": (functools.partial(gptq, act_order=True), _GPTQ | {"desc_act": True}),
    "GPTQ v2": (functools.partial(gptq, true_zeros=True), _GPTQ | {"checkpoint_format": "gptq_v2"}),
    "EXL2": (exl2, {"quant_method": "exl2", "bits": 4.7}),
}


def random_tensors(
    shapes: Iterable[tuple[str, tuple[int, ...]]], weights: str, *, with_dense: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A whole model's tensors on the CPU: as they are stored in that format, and unquantized."""
    torch.manual_seed(0)
    stored: dict[str, Tensor] = {}
    dense: dict[str, Tensor] = {}
    for key, shape in shapes:
        name = key.removesuffix(".weight")
        if len(shape) == 1 or "embed" in name:
            stored[key] = dense[key] = plain(key, shape).half().cpu()
            continue
        quantized = name.endswith(("_proj", ".w1", ".w2", ".w3")) or (name, weights) == ("lm_head", "EXL2")
        tensors, expand = (FORMATS[weights][0] if quantized else fp16)(*shape)
        stored |= {f"{name}.{part}": tensor.cpu() for part, tensor in tensors.items()}
        if with_dense:
            dense[key] = expand().contiguous().cpu()
    return stored, dense


def plain(key: str, shape: tuple[int, ...]) -> Tensor:
    if "embed_tokens" in key:
        # Small, since a tied head would otherwise only ever repeat its input.
        return torch.randn(shape) * shape[1] ** -0.5
    return torch.randn(shape) * 0.3 + ("norm" in key or "scalar" in key)
