"""What the record keeps of a tensor. Its size does not depend on the vocabulary."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from kvcompat.downstream.comparison.trace import Summary

BLOCKS = 64  # a vector of floats is kept as the maximum, minimum and mean of this many parts
_ROWS_AT_ONCE = 256
# These follow from the other tensors, in a form that depends on the release.
_BOOKKEEPING = ("beam_indices", "cache_position", "logits_to_keep", "num_items_in_batch")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def summaries(values: Mapping[str, Any]) -> dict[str, Summary]:
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    return {name: _summary(each.detach()) for name, each in tensors.items() if name not in _BOOKKEEPING}


def _summary(tensor: torch.Tensor) -> Summary:
    shape = tuple(tensor.shape)
    if not tensor.is_floating_point() or not tensor.numel():
        return Summary(shape, tensor.cpu().long().numpy().copy())
    rows = tensor.reshape(-1, shape[-1] if shape else 1)
    blocks, parts = min(BLOCKS, rows.shape[1]), []
    for chunk in torch.split(rows, _ROWS_AT_ONCE):
        chunk = chunk.float()
        highest, lowest = (sign * functional.adaptive_max_pool1d(sign * chunk, blocks) for sign in (1, -1))
        parts.append(torch.cat([highest, lowest, functional.adaptive_avg_pool1d(chunk, blocks)], 1).cpu())
    return Summary(shape, torch.cat(parts).reshape(*shape[:-1], -1).numpy())
