"""The backend that takes every call: any device, dtype and number of tokens, and autograd."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvcompat.kernels import fused
from kvcompat.kernels.fused import CALL_COST, FEW_TOKENS, SPLIT_FROM, Piece
from kvcompat.kernels.tiles import ALL, SMALL_MASK, Planner, Tile
from kvcompat.storage.batch import Batch
from kvcompat.storage.codec import Plain
from kvcompat.storage.span import SegmentedKV, Span
from kvcompat.storage.tensors import Pair, for_rows


def attend(
    query: Tensor,
    kv: SegmentedKV,
    batch: Batch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`reference.attend`, in the query's dtype. Autocast must be off."""
    rows, heads, tokens, width = query.shape
    spans, keys, values, shift = kv
    dtype, value_width = query.dtype, values.shape[3]
    # The fused CPU kernel does not check the last stride, and would read the wrong numbers.
    if query.stride(3) != 1:
        query = query.contiguous()
    if keys.dtype != dtype or values.dtype != dtype or keys.stride(3) != 1 or values.stride(3) != 1:
        keys, values = keys.to(dtype).contiguous(), values.to(dtype).contiguous()
    if window is not None and window >= batch.length:
        window = None

    grad = query.requires_grad or keys.requires_grad or values.requires_grad
    layout = []
    for span in spans:
        grad = grad or span.slots.keys.requires_grad or span.slots.values.requires_grad
        layout.append((span.start, span.stop, len(span.starts), span.columns is None))
    grad = grad and torch.is_grad_enabled()
    softmax_only = softcap is None and sinks is None
    key = (query.shape, values.shape, dtype, query.device, window, shift, grad, softcap, softmax_only, *layout)
    plan: tuple[bool, list[Tile]] | None = batch.plans.get(key)  # type: ignore[assignment]
    if plan is None:
        has_lse = softcap is None and not grad and fused.has_lse(query, value_width)
        one_call = not has_lse or tokens * batch.length <= SMALL_MASK // 2
        if spans and softmax_only and one_call and tokens > FEW_TOKENS and _is_one_run(kv, batch):
            return attend(query, _as_tail(kv), batch, scale, window)
        plan = batch.plans[key] = has_lse, Planner(query, kv, batch, window, has_lse, softmax_only).tiles()
    has_lse, tiles = plan
    whole = len(tiles) == 1 and tiles[0].rows == ALL and tiles[0].tokens.start == 0

    if tokens == 1 and not spans and softmax_only:
        packed = query.reshape(rows, keys.shape[1], -1, width)
        output = packed if whole else packed.new_zeros(*packed.shape[:3], value_width)
        for chosen, _, (cut,) in tiles:
            own = packed, keys, values
            if not whole or cut.slots.start:
                own = packed[chosen], keys[chosen, :, cut.slots], values[chosen, :, cut.slots]
            if whole and has_lse and query.is_cpu and not cut.masked and own[1].shape[2] >= SPLIT_FROM:
                output = fused.split_over_threads(*own, scale)[0].to(dtype)
            elif whole:
                output = sdpa(*own, cut.bias, scale=scale)
            else:
                output[chosen] = sdpa(*own, cut.bias, scale=scale)
        return output.reshape(rows, 1, heads, value_width).contiguous()

    output = query if whole else query.new_zeros(rows, tokens, heads, value_width)
    dense: dict[int, Pair] = {len(spans): (keys, values)}
    for tile in tiles:
        pieces: list[Piece | Span] = []
        for cut in tile.cuts:
            masked, bias = cut.masked, cut.bias
            if cut.segment < len(spans):
                span = spans[cut.segment]
                if span.stride is None and span.columns is not None:  # ragged
                    large = sum(span.lengths) * width * 4 > len(span.lengths) * CALL_COST
                    if large and has_lse and query.is_cpu and tile.rows == ALL and not masked and min(span.lengths):
                        pieces.append(span)
                        continue
                    masked = True
                if not max(span.lengths):
                    continue
                if cut.segment not in dense:
                    dense[cut.segment] = (not grad and span.plans.get(dtype)) or _read(span, dtype)  # type: ignore[assignment]
            if masked and bias is None:
                bias = Planner(query, kv, batch, window, has_lse, softmax_only).bias(tile, cut)
            own_keys, own_values = dense[cut.segment]
            if not whole or cut.slots.start or (cut.slots.stop or batch.length) < own_keys.shape[2]:
                own_keys, own_values = own_keys[cut.owners, :, cut.slots], own_values[cut.owners, :, cut.slots]
            pieces.append((own_keys, own_values, bias, cut.causal))
        queries = query if whole else query[tile.rows, :, tile.tokens]
        if len(pieces) == 1 and softmax_only:
            part = fused.single(queries, own_keys, own_values, bias, cut.causal, scale)
        else:
            part = fused.merged(queries, pieces, scale, softcap, sinks, has_lse)
        if whole:
            return part.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format).contiguous()
        output[tile.rows, tile.tokens] = part.transpose(1, 2)
    return output


def _read(span: Span, dtype: torch.dtype) -> Pair:
    """The span's rectangle. If that is a view, it is kept for the next step."""
    keys, values = span.read()
    if keys.dtype != dtype or values.dtype != dtype or keys.stride(3) != 1 or values.stride(3) != 1:
        return keys.to(dtype).contiguous(), values.to(dtype).contiguous()
    if isinstance(span.slots, Plain) and span.stride is not None:
        span.plans[dtype] = keys.detach(), values.detach()
    return keys, values


def _is_one_run(kv: SegmentedKV, batch: Batch) -> bool:
    """Whether the spans and the tail have every column from their first one on."""
    touching = all(first.stop == second.start for first, second in pairwise(kv.spans))
    complete = kv.shift is None and all(span.columns is None for span in kv.spans)
    return touching and complete and kv.spans[-1].stop + kv.keys.shape[2] == batch.length


def _as_tail(kv: SegmentedKV) -> SegmentedKV:
    parts = [*(span.read() for span in kv.spans), (kv.keys, kv.values)]
    keys, values = (torch.cat([for_rows(each, len(kv.keys)) for each in side], 2) for side in zip(*parts, strict=True))
    return SegmentedKV((), keys, values)
