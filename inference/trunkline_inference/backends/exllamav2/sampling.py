"""Picks tokens where the logits are, with no sort and no wait for the device.

Top-k, top-p and min-p each keep the logits from some level up, ties included. FP16 has only 65,536 levels,
so one histogram gives those thresholds exactly. The draw walks the kept tokens in the order of their ids,
which makes a row's token independent of the other rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline_inference.backend import Choice
from trunkline_inference.backends.exllamav2.gpu import Gpu

NUM_LEVELS = 1 << 16
_BLOCK = 256
# Below this a temperature would divide by zero in FP32, and it picks the likeliest token anyway.
_MIN_TEMPERATURE = 1e-6


class Sampler:
    def __init__(self, pieces: Sequence[bytes], gpu: Gpu) -> None:
        self._gpu = gpu
        self._width = len(pieces) + -len(pieces) % _BLOCK
        known = np.zeros(self._width, dtype=np.bool_)
        known[: len(pieces)] = [bool(piece) for piece in pieces]
        self._known_words = np.packbits(known, bitorder="little").view(np.int32)
        self._unknown = gpu.upload(~known)
        self._bits = gpu.upload((np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32))
        # Every FP16 value from the highest down, and for each the bin that counts it.
        patterns = torch.arange(-NUM_LEVELS // 2, NUM_LEVELS // 2).short()
        levels, bins = patterns.view(torch.half).nan_to_num().float().sort(descending=True)
        self._levels, self._bins = levels.to(gpu.device), bins.to(gpu.device)

    def __call__(self, logits: Tensor, choices: Sequence[Choice]) -> Tensor:
        """One token for each row of FP16 logits."""
        logits = torch.nn.functional.pad(logits, (0, self._width - logits.shape[1])).nan_to_num()
        barred = self._barred(choices)
        scores = logits.float().masked_fill_(barred, -torch.inf)
        best, likeliest = scores.max(dim=1, keepdim=True)
        settings = [choice.settings for choice in choices]
        if not any(each.temperature for each in settings):
            return likeliest[:, 0]
        numbers = [
            (max(each.temperature, _MIN_TEMPERATURE), each.top_k or self._width, each.top_p, each.min_p)
            for each in settings
        ]
        temperature, top_k, top_p, min_p = self._gpu.upload(np.array(numbers, np.float32)).T[:, :, None]
        weights = (scores - best).div_(temperature).exp_()
        if any(each.top_k or each.top_p < 1 for each in settings):
            level_weights = (self._levels - best).clamp_(max=0).div_(temperature).exp_()
            weights *= scores >= self._lowest_kept(logits, barred, level_weights, top_k, top_p)
        if any(each.min_p for each in settings):
            weights *= weights >= min_p
        # A negative noise stands for temperature 0.
        noise = self._gpu.upload(np.array([[c.noise if c.settings.temperature else -1.0] for c in choices]))
        return torch.where(noise < 0, likeliest, _crossing(weights, noise, relative=True))[:, 0]

    def _barred(self, choices: Sequence[Choice]) -> Tensor:
        if all(choice.mask is None for choice in choices):
            return self._unknown.expand(len(choices), -1)
        words = np.tile(self._known_words, (len(choices), 1))
        for row, choice in zip(words, choices, strict=True):
            if choice.mask is not None:
                row[: len(choice.mask)] &= choice.mask
        return (self._gpu.upload(words)[:, :, None] & self._bits).flatten(1) == 0

    def _lowest_kept(
        self, logits: Tensor, barred: Tensor, level_weights: Tensor, top_k: Tensor, top_p: Tensor
    ) -> Tensor:
        bins = logits.view(torch.int16).long().add_(NUM_LEVELS // 2)
        counts = torch.zeros((len(logits), NUM_LEVELS), dtype=torch.int32, device=logits.device)
        counts = counts.scatter_add_(1, bins, (~barred).int()).index_select(1, self._bins)
        by_count = self._levels[_crossing(counts, top_k - 0.5, relative=False)]
        masses = level_weights * counts * (self._levels >= by_count)
        return self._levels[_crossing(masses, top_p, relative=True)]


def _crossing(amounts: Tensor, target: Tensor, *, relative: bool) -> Tensor:
    """By row, the first index at which the running sum passes the target, or that share of the whole.

    It finds the block first, as a running sum over a whole row is slow on a GPU.
    """
    blocks = amounts.view(len(amounts), -1, _BLOCK)
    sums = blocks.sum(dim=2, dtype=torch.float64)
    block, rest = _first_past(sums, target * sums.sum(dim=1, keepdim=True) if relative else target)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return _first_past(inside.double(), rest)[0].add_(block, alpha=_BLOCK)


def _first_past(amounts: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """That index, and how far into its amount the target lies. Rounding never leads to an amount of 0."""
    running = amounts.cumsum(dim=1)
    target = torch.minimum(target, running[:, -1:] * (1 - 1e-12))
    index = ((running > target) & (amounts > 0)).byte().argmax(dim=1, keepdim=True)
    return index, target - (running - amounts).gather(1, index)
