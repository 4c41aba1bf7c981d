"""Matrix products: ExLlamaV2's kernels for EXL2 and GPTQ weights, and torch's for FP16."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline_inference.backends.exllamav2.extension import EXTENSION

Linear = Callable[[Tensor], Tensor]

# The extension times its first 200 products for each EXL2 shape and each of 1 to 4 rows, and waits for each.
_TUNING_CALLS = 201
_TUNED_ROWS = range(1, 5)
# It expands a matrix only if it is allowed all of its rows, counted in whole blocks.
_EXPANSION_BLOCK = 128


@dataclass(frozen=True)
class DenseLinear:
    weight: Tensor  # [width, height]
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)


class QuantizedLinear:
    """In the extension, up to 32 rows read the packed weights. For more, it expands the matrix into `scratch`
    and calls cuBLAS; with no scratch it keeps to the packed weights.
    """

    def __init__(
        self, tensors: dict[str, Tensor], height: int, scratch: Tensor | None, *, true_zeros: bool
    ) -> None:
        EXTENSION.activate()
        from exllamav2 import ext

        self.height = height
        self._packed = tensors["q_weight"] if "q_weight" in tensors else tensors["qweight"]
        # The extension holds bare pointers into these two, and reorders the weights in place.
        self.tensors = tensors
        self._scratch = scratch
        self.expands = scratch is not None
        # In rising order: up to that many rows, the product that replaces the extension's, if one does.
        self.routes: Sequence[tuple[int, Linear | None]] = ()
        self._multiply = ext.ext_c.gemm_half_q_half
        self._handle = ext.make_q_matrix(
            tensors,
            ext.none_tensor if scratch is None else scratch,
            max_dq_rows=0 if scratch is None else height + -height % _EXPANSION_BLOCK,
            offset_qzeros=true_zeros,
        )
        weakref.finalize(self, ext.ext_c.free_q_matrix, self._handle)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is contiguous: the extension reads no strides."""
        routed = next((product for most_rows, product in self.routes if len(x) <= most_rows), None)
        return (routed or self.by_library)(x)

    def by_library(self, x: Tensor) -> Tensor:
        product = x.new_empty((x.shape[0], self._packed.shape[1]))
        self._multiply(x, self._handle, product, False)
        return product

    def tune(self) -> None:
        """Gets the timing of this shape over with. A wait inside a graph's capture would break it."""
        for rows in _TUNED_ROWS:
            x = torch.zeros((rows, self.height), dtype=torch.half, device=self._packed.device)
            for _ in range(_TUNING_CALLS):
                self.by_library(x)
