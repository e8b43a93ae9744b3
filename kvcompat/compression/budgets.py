"""Allocations: from each layer's (kv_heads, slots) scores, and an average number of slots a head, what is kept.

Slots that must not be kept score -inf. Of equal scores the later token wins.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvcompat.adapters.shards import Shards

Allocation = Callable[[list[Tensor], int, int], list[Tensor]]
"""(scores, kept, window) -> boolean masks. `window` is the number of recent tokens that the method protects."""

STEEPNESS = 20
"""PyramidKV's beta: the last layer gets the average divided by this."""


def _best(scores: Tensor, count: int) -> Tensor:
    order = scores.argsort(dim=-1, stable=True)[..., max(scores.shape[-1] - count, 0) :]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order, True) & (scores > -torch.inf)


def uniform(scores: list[Tensor], kept: int, window: int) -> list[Tensor]:
    return [_best(layer, kept) for layer in scores]


def pyramid(scores: list[Tensor], kept: int, window: int) -> list[Tensor]:
    """Beyond the window, the count falls in a straight line, as steeply as the first layer's tokens allow."""
    available = int((scores[0] > -torch.inf).sum(1).max())
    slope = max(min((kept - window) * (1 - 1 / STEEPNESS), available - kept), 0)
    steps = torch.linspace(1, -1, len(scores)).tolist() if len(scores) > 1 else [0]
    return [_best(layer, kept + int(slope * step)) for layer, step in zip(scores, steps, strict=True)]


def shared(scores: list[Tensor], kept: int, window: int) -> list[Tensor]:
    """The best slots of all heads and layers, with at least one in every head."""
    lifted = [layer.masked_fill(_best(layer, 1), torch.inf).flatten().to(scores[0].device) for layer in scores]
    chosen = _best(torch.cat(lifted), kept * sum(map(len, scores))).split([len(layer) for layer in lifted])  # type: ignore[no-untyped-call]
    return [part.view_as(layer).to(layer.device) for part, layer in zip(chosen, scores, strict=True)]


def across(shards: Shards, allocation: Allocation, pooled: bool) -> Allocation:
    """The same choice as if this process had the heads of all the others too. `pooled` is that of the method."""

    def allocate(scores: list[Tensor], kept: int, window: int) -> list[Tensor]:
        whole = []
        for parts in zip(*shards.gather([layer.cpu() for layer in scores]), strict=True):
            parts = (torch.stack(parts).mean(0),) * len(parts) if pooled else parts
            slots = max(part.shape[1] for part in parts)
            whole.append(torch.cat([pad(part, (slots - part.shape[1], 0), value=-torch.inf) for part in parts]))
        return [
            chosen.chunk(len(chosen) // len(mine))[shards.rank][:, -mine.shape[1] :].to(mine.device)
            for chosen, mine in zip(allocation(whole, kept, window), scores, strict=True)
        ]

    return allocation if shards.group is None else allocate


ALLOCATIONS: dict[str, Allocation] = {"uniform": uniform, "pyramid": pyramid, "shared": shared}
