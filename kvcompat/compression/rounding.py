"""Rounding keys so that their products with typical queries change least.

This is GPTQ's error feedback (Frantar et al. 2022, arXiv:2210.17323), with keys for weights and queries for inputs.
Channels are rounded one after another, and each makes up for the error of those before it as far as the queries'
channels are correlated. The grid and the stored layout are those of `Packed.of`.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvcompat.storage.codec import quantise

DAMPING = 0.05
"""Added to the diagonal of the queries' second moment, as a share of its mean."""


def round_keys(keys: Tensor, zero: Tensor, scale: Tensor, counts: list[int], bits: int, queries: Tensor) -> Tensor:
    """The codes of (slots, head_dim) keys, a byte each. The keys are runs of `counts` slots, one run for each head.

    `zero` and `scale` have the shape of `keys`, and all three are float32. `queries` is (kv_heads, count, head_dim).
    A head whose queries are all zero gets the nearest codes.
    """
    order, feedback = _feedback(queries)
    keys, zero, scale = (  # (kv_heads, channels in order, most slots), so that all heads take each step together
        pad_sequence(list(each.split_with_sizes(counts)), batch_first=True).mT.take_along_dim(order[..., None], 1)
        for each in (keys, zero, scale)
    )
    codes, errors = torch.empty_like(keys, dtype=torch.uint8), torch.zeros_like(keys)
    for channel in range(keys.shape[1]):
        own = slice(channel, channel + 1)
        wanted = torch.baddbmm(keys[:, own], feedback[:, own, :channel], errors[:, :channel])
        codes[:, own] = code = quantise(wanted, zero[:, own], scale[:, own], bits)
        errors[:, own] = keys[:, own] - zero[:, own] - code * scale[:, own]
    codes = codes.take_along_dim(order.argsort(1)[..., None], 1).mT
    return torch.cat([head[:count] for head, count in zip(codes, counts, strict=True)])


def _feedback(queries: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's channels, those with the largest queries first, and how much of each one's error a later one takes.

    With the second moment factored as U @ U.T for an upper triangular U, the loss is the squared norm of U.T @ errors,
    whose entry i involves the first i + 1 channels only. Channel i is rounded to bring that entry closest to zero.
    """
    queries = queries.float()
    tiny = torch.finfo(queries.dtype).tiny
    queries = queries / queries.abs().amax((1, 2), keepdim=True).clamp(min=tiny)
    energy, order = queries.square().sum(1).sort(dim=1, descending=True, stable=True)
    backwards = queries.take_along_dim(order.flip(1)[:, None], 2)
    moment = backwards.mT @ backwards / energy.mean(1).clamp(min=tiny)[:, None, None]
    moment.diagonal(dim1=1, dim2=2).add_(DAMPING)
    upper = torch.linalg.cholesky_ex(moment).L.flip(1, 2)
    return order, (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.nan_to_num(0, 0, 0)
