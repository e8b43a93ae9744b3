"""The entry points, which choose the fastest kernel that can take a call."""

import torch
from torch import Tensor

from kvcompat.kernels import fused, torch_backend
from kvcompat.storage.batch import Batch
from kvcompat.storage.span import SegmentedKV


def attend(
    query: Tensor,
    kv: SegmentedKV,
    batch: Batch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`reference.attend`. The result has the query's dtype, or that of autocast."""
    kind = "cpu" if query.is_cpu else query.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        query = query if query.dtype == torch.float64 else query.to(torch.get_autocast_dtype(kind))
        with torch.autocast(kind, enabled=False):
            return attend(query, kv, batch, scale, window, softcap, sinks)
    return torch_backend.attend(query, kv, batch, scale, window, softcap, sinks)


def attend_masked(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention over dense tensors under any boolean or additive mask. Without one, every query sees every key."""
    if keys.dtype != query.dtype or values.dtype != query.dtype:
        keys, values = keys.to(query.dtype), values.to(query.dtype)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        mask = mask.clamp(min=max(torch.finfo(query.dtype).min, torch.finfo(mask.dtype).min)).to(query.dtype)
    return fused.single(query, keys, values, mask, False, scale).transpose(1, 2).contiguous()
