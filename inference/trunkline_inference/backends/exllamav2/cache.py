"""The memory of the key-value cache: on the device, and in the host for pages that are parked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.backends.exllamav2.support import Heads
from trunkline_runtime.errors import StartupError

CACHE_BITS = (16, 8, 4)
_SCALE_BYTES = 2
_MIN_PAGES_PER_SLAB = 16


@dataclass(frozen=True)
class PageLayout:
    """A page is one block of bytes: for each layer, keys and values, and head, the tokens' vectors.

    Below 16 bits the vectors are codes, and the tokens' scales follow them; see `cache_kernels`.
    """

    num_layers: int
    heads: Heads
    page_size: int
    bits: int = 16

    def __post_init__(self) -> None:
        if self.bits not in CACHE_BITS:
            raise StartupError(f"cache_bits is {self.bits}, and must be 16, 8 or 4.")
        if self.bits < 16 and self.heads.dim % 16:
            raise StartupError(
                f"A head of {self.heads.dim} values cannot be quantized: set cache_bits to 16."
            )

    @property
    def page_bytes(self) -> int:
        per_head = self._vector_bytes + _SCALE_BYTES * (self.bits < 16)
        return self.num_layers * 2 * self.heads.num_kv * self.page_size * per_head

    def layers(self, pages: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, as [page, head, token, vector] views of [page, byte] memory."""
        blocks = pages.view(len(pages), self.num_layers, 2, self.heads.num_kv, -1)
        vectors = blocks[..., : self.page_size * self._vector_bytes]
        vectors = vectors.view(torch.half) if self.bits == 16 else vectors
        vectors = vectors.view(*blocks.shape[:-1], self.page_size, -1)
        return [(layer[:, 0], layer[:, 1]) for layer in vectors.unbind(1)]

    @property
    def _vector_bytes(self) -> int:
        return self.heads.dim * self.bits // 8


class Cache:
    """No copy waits: the device does them in order with the steps, and the host never reads a saved page."""

    def __init__(self, layout: PageLayout, num_pages: int, gpu: Gpu) -> None:
        self.layout = layout
        self.pages = torch.zeros((num_pages, layout.page_bytes), dtype=torch.uint8, device=gpu.device)
        self.layers = layout.layers(self.pages)
        self._gpu = gpu
        # Pinning memory takes far longer than filling it, so what was pinned once is used again.
        self._spare: list[Tensor] = []

    def copy(self, source: int, target: int) -> None:
        self.pages[target].copy_(self.pages[source])

    def save(self, pages: Sequence[int]) -> list[Tensor]:
        """Copies of those pages in host memory, which go to `discard` in the end."""
        size = self.layout.page_bytes
        while len(self._spare) < len(pages):
            # torch pins in powers of two.
            slab = self._gpu.host_memory(triton.next_power_of_2(_MIN_PAGES_PER_SLAB * size))
            self._spare += slab[: len(slab) // size * size].view(-1, size).unbind()
        return [self._spare.pop().copy_(self.pages[page], non_blocking=True) for page in pages]

    def restore(self, saved: Sequence[Tensor], pages: Sequence[int]) -> None:
        for copy, page in zip(saved, pages, strict=True):
            self.pages[page].copy_(copy, non_blocking=True)

    def discard(self, saved: Sequence[Tensor]) -> None:
        self._spare += saved
