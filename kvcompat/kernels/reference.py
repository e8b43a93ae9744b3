"""What every kernel must compute, written as plainly as it can be."""

import torch
from torch import Tensor

from kvcompat.storage.batch import Batch
from kvcompat.storage.span import Rectangle, SegmentedKV
from kvcompat.storage.tensors import for_rows


def joined(kv: SegmentedKV, length: int) -> Rectangle:
    """The spans and the tail, which ends at the column `length`, as one rectangle with a row for each row."""
    rows, kv_heads, slots, _ = kv.keys.shape
    tail = torch.arange(length - slots, length, device=kv.keys.device).expand(rows, kv_heads, -1)
    parts = [Rectangle(*(for_rows(each, rows) for each in span.rectangle())) for span in kv.spans]
    if kv.shift is not None:
        shift = torch.tensor(kv.shift, device=tail.device)[:, None, None]
        parts = [part._replace(columns=torch.where(part.columns < 0, -1, part.columns + shift)) for part in parts]
        tail = tail.masked_fill(tail < kv.spans[-1].stop + shift, -1)
    parts.append(Rectangle(kv.keys, kv.values, tail))
    return Rectangle(*(torch.cat(each, 2) for each in zip(*parts, strict=True)))


def attend(
    query: Tensor,
    kv: SegmentedKV,
    batch: Batch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention of the batch's last columns. `sinks` has a logit for each head, which joins the softmax.

    A query that is padding, or whose column a shifted span covers, may get any finite output.
    """
    group = query.shape[1] // kv.keys.shape[1]
    keys, values, columns = (each.repeat_interleave(group, 1) for each in joined(kv, batch.length))
    precise = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(precise) @ keys.to(precise).mT * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~batch.visible(columns, query.shape[2], window), torch.finfo(precise).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(precise)[:, None, None].expand(*scores.shape[:3], 1)], 3)
    output = scores.softmax(3)[..., : keys.shape[2]] @ values.to(precise)
    return output.to(query.dtype).transpose(1, 2).contiguous()
