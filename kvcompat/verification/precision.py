"""How far the keys and values that a lossy cache holds may be from the true ones."""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_GROWTH = 8.0
"""Refitted values are within this factor of the true ones' norm."""
FEWEST_SLOTS = 4
"""In a head with fewer, each refitted value is near the mean of all the true ones, and need not resemble its own."""
FEWEST_NUMBERS = 128
"""The cosine of fewer is too noisy to judge."""


class Precision(NamedTuple):
    """Of a cache's keys, or of its values."""

    name: str
    bits: int | None
    is_refitted: bool = False

    def fault(self, held: Tensor, true: Tensor, kept: Tensor, extent: float, tolerance: float) -> str | None:
        """What is wrong with the `kept` ones among (rows, kv_heads, columns, head_dim), as the end of a sentence.

        `extent` is the distance from the layer's lowest true number to its highest, which bounds every group's range.
        """
        held, true = held.float(), true.float()
        if not kept.any() or (error := float((held - true)[kept].abs().max())) <= tolerance * extent:
            return None
        if self.is_refitted:
            return _refit_fault(held, true, kept)
        step = 0.0 if self.bits is None else extent / (2**self.bits - 1)
        if error <= step + tolerance * extent:
            return None
        return f"are off by {error:.2g}" + (f", but a step of {self.bits} bits is at most {step:.2g}" if step else "")


def _refit_fault(held: Tensor, true: Tensor, kept: Tensor) -> str | None:
    """Refitted values have no one right answer, but a mean of n has a cosine of about 1 / sqrt(n) with each of them."""
    if not held[kept].isfinite().all() or not held[kept].any():
        return "are all zero, or not finite"
    heads = kept.sum(2) >= FEWEST_SLOTS
    held, true = (each[kept & heads[..., None]].flatten() for each in (held, true))
    if len(held) < FEWEST_NUMBERS:
        return None
    cosine, growth = float(torch.cosine_similarity(held, true, 0)), float(held.norm() / true.norm())
    if cosine >= float(kept[heads].float().mean()) ** 0.5 / 3 and 1 / MOST_GROWTH <= growth <= MOST_GROWTH:
        return None
    return f"are unlike the true ones, with a cosine of {cosine:.2f} and {growth:.2g} times their norm"
