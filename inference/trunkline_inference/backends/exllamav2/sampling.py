"""Picks tokens where the logits are, by the rules of `sampling.pick_token`, with no sort and no wait.

FP16 has only 65,536 levels, so one histogram says exactly where top-k and top-p cut. The draw walks the kept
tokens in the order of their ids, which makes a row's token independent of the other rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline_inference.backend import Choice
from trunkline_inference.backends.exllamav2.gpu import Gpu

NUM_LEVELS = 1 << 16
_BLOCK = 256
# Below this a temperature could be 0 in FP32, and it picks the likeliest token anyway.
_MIN_TEMPERATURE = 1e-12


class Sampler:
    def __init__(self, pieces: Sequence[bytes], gpu: Gpu) -> None:
        self._gpu = gpu
        self._width = len(pieces) + -len(pieces) % _BLOCK
        known = np.zeros(self._width, dtype=np.bool_)
        known[: len(pieces)] = [bool(piece) for piece in pieces]
        self._known_words = np.packbits(known, bitorder="little").view(np.int32)
        self._unknown = gpu.upload(~known)
        self._ids = gpu.upload(np.arange(self._width))
        self._bits = gpu.upload((np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32))
        # Every FP16 value from the highest down, and for each the bin that counts it.
        patterns = torch.arange(-NUM_LEVELS // 2, NUM_LEVELS // 2).short()
        levels, bins = patterns.view(torch.half).nan_to_num().float().sort(descending=True)
        self._levels, self._bins = levels.to(gpu.device), bins.to(gpu.device)

    def __call__(self, logits: Tensor, choices: Sequence[Choice]) -> list[int | None]:
        """A token for each row of FP16 logits, or None where the highest allowed one is not finite."""
        logits = torch.nn.functional.pad(logits, (0, self._width - logits.shape[1]))
        barred = self._barred(choices)
        scores = logits.float().masked_fill_(barred, -torch.inf)
        best, tokens = scores.max(dim=1, keepdim=True)
        if any(choice.settings.temperature for choice in choices):
            # A negative noise stands for temperature 0.
            noise = self._gpu.upload(
                np.array([[c.noise if c.settings.temperature else -1.0] for c in choices])
            )
            weights = self._weights(logits, barred, scores, best, choices)
            tokens = torch.where(noise < 0, tokens, _crossing(weights, noise, relative=True)[0])
        picks = torch.where(best.isfinite(), tokens, -1)[:, 0].tolist()
        return [token if token >= 0 else None for token in picks]

    def _barred(self, choices: Sequence[Choice]) -> Tensor:
        if all(choice.mask is None for choice in choices):
            return self._unknown.expand(len(choices), -1)
        words = np.tile(self._known_words, (len(choices), 1))
        for row, choice in zip(words, choices, strict=True):
            if choice.mask is not None:
                row[: len(choice.mask)] &= choice.mask
        return (self._gpu.upload(words)[:, :, None] & self._bits).flatten(1) == 0

    def _weights(
        self, logits: Tensor, barred: Tensor, scores: Tensor, best: Tensor, choices: Sequence[Choice]
    ) -> Tensor:
        """Each token's chance against the likeliest, and 0 for those that a filter drops."""
        settings = [choice.settings for choice in choices]
        numbers = [
            (max(each.temperature, _MIN_TEMPERATURE), each.top_k or self._width, each.top_p, each.min_p)
            for each in settings
        ]
        temperature, top_k, top_p, min_p = self._gpu.upload(np.array(numbers, np.float32)).T[:, :, None]
        weights = (scores - best).div_(temperature).exp_()
        if any(each.top_k or each.top_p < 1 for each in settings):
            level_weights = (self._levels - best).clamp_(max=0).div_(temperature).exp_()
            lowest, num_tied = self._cut(self._histogram(logits, barred), level_weights, top_k, top_p)
            tied = scores == lowest
            last_tied, _ = _crossing(tied, num_tied - 0.5, relative=False)
            weights *= (scores > lowest) | (tied & (self._ids <= last_tied))
        if any(each.min_p for each in settings):
            weights *= weights >= min_p
        return weights

    def _histogram(self, logits: Tensor, barred: Tensor) -> Tensor:
        """How many allowed tokens each level has."""
        # Adding 0 turns -0 into +0.
        bins = (logits + 0.0).view(torch.int16).long().add_(NUM_LEVELS // 2)
        counts = torch.zeros((len(logits), NUM_LEVELS), dtype=torch.int32, device=logits.device)
        return counts.scatter_add_(1, bins, (~barred).int()).index_select(1, self._bins)

    def _cut(
        self, counts: Tensor, level_weights: Tensor, top_k: Tensor, top_p: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The lowest logit that is kept, and how many of the tokens that have it."""
        level, rest = _crossing(counts, top_k - 0.5, relative=False)
        counts = (counts * (self._levels > self._levels[level])).scatter_(1, level, rest.ceil().int())
        level, rest = _crossing(level_weights * counts, top_p, relative=True)
        num_tied = (rest / level_weights.gather(1, level)).ceil().clamp(min=1)
        return self._levels[level], torch.minimum(num_tied, counts.gather(1, level))


def _crossing(amounts: Tensor, target: Tensor, *, relative: bool) -> tuple[Tensor, Tensor]:
    """By row, the first index at which the running sum passes the target (or that share of the whole), and
    how far into its amount the target lies. The block is found first: a long running sum is slow on a GPU.
    """
    blocks = amounts.view(len(amounts), -1, _BLOCK)
    sums = blocks.sum(dim=2, dtype=torch.float64)
    block, rest = _first_past(sums, target * sums.sum(dim=1, keepdim=True) if relative else target)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    index, rest = _first_past(inside.double(), rest)
    return index.add_(block, alpha=_BLOCK), rest


def _first_past(amounts: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Neither rounding nor a target beyond the whole leads to an amount of 0."""
    running = amounts.cumsum(dim=1)
    target = torch.minimum(target, running[:, -1:] * (1 - 1e-12))
    index = ((running > target) & (amounts > 0)).byte().argmax(dim=1, keepdim=True)
    return index, target - (running - amounts).gather(1, index)
