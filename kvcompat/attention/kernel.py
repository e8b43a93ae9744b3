"""Attention over segments. Each key is read once, for all the query heads and all the rows that use it."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvcompat.attention import fused, padding
from kvcompat.attention.fused import CALL_COST, Partial
from kvcompat.attention.masks import Mask, lowest
from kvcompat.storage.segment import Segment, for_rows, join


def attend(query: Tensor, segments: list[Segment], mask: Mask | None, scale: float) -> Tensor:
    """Every query sees every slot that `mask` does not hide. The result has the query's layout."""
    first = segments[0]
    if len(segments) == 1 and first.columns is None and len(first.keys) == len(query) and not first.start:
        return whole(query, first.keys, first.values, mask, scale)
    query = query.to(_result_dtype(query))
    if len(segments) > 2 or not all(fused.available(query, each.keys, each.values) for each in segments):
        keys, values, bias = joined(query, segments, mask)
        return _grouped(query, keys, values, bias, scale)
    parts = [_partial(query, segment, mask, scale) for segment in segments]
    return fused.merged(*parts) if len(parts) == 2 else parts[0][0]


def joined(query: Tensor, segments: list[Segment], mask: Mask | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The segments as ordinary keys, values and additive mask, for attention that knows no segments."""
    rows, segments = len(query), [segment.padded() for segment in segments]
    keys, values = join(segments, rows)
    biases = [_bias(query, segment, mask) for segment in segments]
    if all(bias is None for bias in biases):
        return keys, values, None
    shape = rows, max(bias.shape[1] for bias in biases if bias is not None), query.shape[2]
    parts = [
        (query.new_zeros(()) if bias is None else bias).expand(*shape, segment.keys.shape[2])
        for bias, segment in zip(biases, segments, strict=True)
    ]
    return keys, values, torch.cat(parts, 3)


def _bias(query: Tensor, segment: Segment, mask: Mask | None) -> Tensor | None:
    bias = mask.bias(segment.start, segment.stop, query.dtype) if mask else None
    if segment.columns is None or (bias is None and not segment.gaps):
        return bias
    columns = for_rows(segment.columns, len(query)).repeat_interleave(query.shape[1] // segment.keys.shape[1], 1)
    columns = columns.long().unsqueeze(2)
    picked = query.new_zeros(()) if bias is None else bias.take_along_dim(columns.clamp(min=0), 3)
    return torch.where(columns < 0, lowest(query.dtype), picked)


def whole(query: Tensor, keys: Tensor, values: Tensor, mask: Mask | None, scale: float) -> Tensor:
    """`attend`, for keys that lie in one tensor with a row for each row of the batch."""
    if mask is None:
        return _grouped(query, keys, values, None, scale)
    bias = mask.bias(0, keys.shape[2], query.dtype, finite=False)
    parts = None if bias is None else padding.parts(query, keys, mask, bias)
    if parts is None:
        return _grouped(query, keys, values, bias, scale)
    output = query.new_zeros(*query.shape[:3], values.shape[3], dtype=_result_dtype(query))
    for rows, start, rest in parts:
        real = keys[rows, :, start:], values[rows, :, start:]
        if rest is None and query.shape[2] > 1:
            output[rows, :, start:] = sdpa(query[rows, :, start:], *real, is_causal=True, scale=scale, enable_gqa=True)
        else:
            output[rows] = _grouped(query[rows], *real, rest, scale)
    return output


def _result_dtype(query: Tensor) -> torch.dtype:
    kind = query.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype


def _grouped(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if _stays_unpacked(query, keys, bias):
        return sdpa(query, keys, values, bias, scale=scale, enable_gqa=True)
    packed, bias = _pack(query, keys, bias)
    pieces = 1 if bias is not None else fused.pieces_for(packed, keys)
    if pieces > 1 and query.is_cpu and fused.available(query, keys, values) and not torch.is_autocast_enabled("cpu"):
        output = fused.in_pieces(packed, keys, values, scale, pieces)[0]
    else:
        output = sdpa(packed, keys, values, bias, scale=scale)
    return output.reshape(*query.shape[:3], -1)


def _stays_unpacked(query: Tensor, keys: Tensor, bias: Tensor | None) -> bool:
    """Many queries already share each read of a key, and packing would copy their mask for each head."""
    return bias is not None and query.is_cpu and query.shape[2] > 16 and len(keys) == len(query)


def _pack(query: Tensor, keys: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Make one query axis of all the heads and rows that read the same keys."""
    rows, heads, tokens, width = query.shape
    owners, kv_heads = keys.shape[:2]
    fanout, group = rows // owners, heads // kv_heads
    if fanout > 1:
        query = query.reshape(owners, fanout, kv_heads, group * tokens, width).transpose(1, 2)
    packed = query.reshape(owners, kv_heads, fanout * group * tokens, width)
    if bias is None or (bias.shape[1:3] == (1, 1) and fanout == 1):
        return packed, bias
    lanes = kv_heads if bias.shape[1] > 1 else 1
    bias = bias.expand(rows, lanes * group, tokens, -1).reshape(owners, fanout, lanes, group * tokens, -1)
    return packed, bias.transpose(1, 2).flatten(2, 3)


def _partial(query: Tensor, segment: Segment, mask: Mask | None, scale: float) -> Partial:
    if segment.keys.dtype != query.dtype or segment.values.dtype != query.dtype:
        segment = segment._replace(keys=segment.keys.to(query.dtype), values=segment.values.to(query.dtype))
    if segment.counts is not None:
        counts = [count for row in segment.counts for count in row]
        unmasked = mask is None or mask.bias(segment.start, segment.stop, query.dtype) is None
        if query.is_cpu and unmasked and min(counts) and segment.keys.numel() * 4 > len(counts) * CALL_COST:
            return _head_by_head(query, segment, counts, scale)
        segment = segment.padded()
    bias = _bias(query, segment, mask)
    if _stays_unpacked(query, segment.keys, bias):
        assert bias is not None
        return _unpacked(query, segment, bias, scale)
    packed, bias = _pack(query, segment.keys, bias)
    return _unpack(query, fused.partial(packed, segment.keys, segment.values, bias, scale))


def _unpacked(query: Tensor, segment: Segment, bias: Tensor, scale: float) -> Partial:
    """Each key-value head counts as a row, because older kernels assume, unchecked, as many heads as the query has."""
    rows, kv_heads = segment.keys.shape[:2]
    group = query.shape[1] // kv_heads
    keys, values = (side.flatten(0, 1).unsqueeze(1).expand(-1, group, -1, -1) for side in segment[:2])
    bias = bias.expand(rows, max(bias.shape[1], kv_heads), -1, -1).reshape(rows * kv_heads, -1, *bias.shape[2:])
    output, lse = fused.partial(query.reshape(-1, group, *query.shape[2:]), keys, values, bias, scale)
    return output.reshape(*query.shape[:3], -1), lse.reshape(*query.shape[:3], 1)


def _head_by_head(query: Tensor, segment: Segment, counts: list[int], scale: float) -> Partial:
    assert segment.counts is not None
    owners, kv_heads = len(segment.counts), len(segment.counts[0])
    packed, _ = _pack(query, query.new_empty(owners, kv_heads, 0), None)
    keys, values = segment.keys[None, None], segment.values[None, None]
    parts = [
        fused.partial(own, keys.narrow(2, stop - count, count), values.narrow(2, stop - count, count), None, scale)
        for own, count, stop in zip(packed.flatten(0, 1)[:, None, None], counts, accumulate(counts), strict=True)
    ]
    output, lse = (torch.cat(each).view(*packed.shape[:3], -1) for each in zip(*parts, strict=True))
    return _unpack(query, (output, lse))


def _unpack(query: Tensor, part: Partial) -> Partial:
    rows, heads, tokens, _ = query.shape
    owners = len(part[0])
    if owners != rows:
        output, lse = (each.unflatten(2, (rows // owners, -1)).transpose(1, 2) for each in part)  # type: ignore[no-untyped-call]
        part = output, lse
    return part[0].reshape(rows, heads, tokens, -1), part[1].reshape(rows, heads, tokens, 1)
