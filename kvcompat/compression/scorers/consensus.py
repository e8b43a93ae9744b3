"""The scores of the method `matching`: kvzip's, raised for the tokens that the model's other heads attend to as well.

A head that copies the text attends to every token in turn, so its own scores hardly tell which of them matter.
"""

import torch
from torch import Tensor

from kvcompat.adapters.shards import Shards

POWER = 0.5
"""How much the other heads count: 0 leaves kvzip's scores as they are."""


def weighted(peaks: list[Tensor], shards: Shards | None = None) -> list[Tensor]:
    """Each layer's (kv_heads, tokens) `kvzip.peak_attention` for one row, times a weight for each token.

    The weight grows with the token's mean score in all heads of all layers, each head's taken relative to its own
    mean. The result goes on to `kvzip.balanced`.
    """
    relative = [(layer / layer.mean(1, keepdim=True).clamp(min=1e-30)).to(peaks[0].device) for layer in peaks]
    mean = torch.cat(relative).mean(0)
    if shards is not None and shards.group is not None:  # each process has as many heads
        mean = torch.stack(shards.gather(mean.cpu())).mean(0)
    weights = mean**POWER
    return [layer * weights.to(layer.device) for layer in peaks]
