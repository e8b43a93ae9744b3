"""Attention over dense pieces of the keys with torch's own kernels, and their merge by log-sum-exp."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvcompat.storage.span import Span
from kvcompat.storage.tensors import for_rows
from kvcompat.torch_private import efficient_attention_cuda, flash_attention_cpu, flash_attention_cuda

Partial = tuple[Tensor, Tensor]
"""Attention over some of the keys: the (rows, heads, tokens, head_dim) output, and the scores' log-sum-exp."""
Piece = tuple[Tensor, Tensor, Tensor | None, bool]
"""Keys, values, an additive mask, and whether they are the queries' own tokens, to be seen causally."""

FEW_TOKENS = 16
"""Up to this many queries a row, reading the keys costs more than computing with them."""
CALL_COST = 32_768
"""One more kernel call on a CPU costs about as much as reading this many numbers."""
SHORTEST_SPLIT, SPLIT_FROM = 512, 2560
_CUDA_ALIGNMENT = 16


def has_lse(query: Tensor, value_width: int) -> bool:
    """Whether a fused kernel returns the log-sum-exp of these shapes. No gradient flows through it."""
    width = query.shape[3]
    if query.is_cuda:
        return efficient_attention_cuda is not None and query.element_size() < 8 and width % 8 == value_width % 8 == 0
    return flash_attention_cpu is not None and query.is_cpu and width == value_width


def single(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """SDPA of keys that have a row for each row. It is differentiable. The result has the query's layout."""
    rows, heads, tokens, width = query.shape
    kv_heads, value_width = keys.shape[1], values.shape[3]
    if not causal and (tokens <= FEW_TOKENS or mask is None):
        packed = query.reshape(rows, kv_heads, -1, width)
        if mask is not None and heads > kv_heads and mask.shape[1:3] != (1, 1):
            lanes = kv_heads if mask.shape[1] > 1 else 1
            mask = mask.expand(-1, lanes * heads // kv_heads, tokens, -1).reshape(len(mask), lanes, -1, mask.shape[3])
        if tokens <= FEW_TOKENS or width == value_width:
            return sdpa(packed, keys, values, mask, scale=scale).reshape(rows, heads, tokens, value_width)
    if query.is_cpu and width != value_width:  # SDPA would write out all the scores
        query, keys, values = (pad(t, (0, max(width, value_width) - t.shape[3])) for t in (query, keys, values))
    elif query.is_cuda and (mask is not None or query.element_size() > 2):  # only flash attention takes groups
        keys, values = (each.repeat_interleave(heads // kv_heads, 1) for each in (keys, values))
    output = sdpa(query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return output if width <= value_width else output[..., :value_width]


def merged(
    query: Tensor,
    pieces: Sequence[Piece | Span],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    fused: bool,
) -> Tensor:
    """Attention over all the pieces, in the query's layout and at least float32. A span is ragged and needs no mask.

    The heads and rows that read the same keys become one axis of queries, so that each key is read once.
    """
    rows, heads, tokens, width = query.shape
    precise = torch.promote_types(query.dtype, torch.float32)
    for index, piece in enumerate(pieces):
        if isinstance(piece, Span):
            owners, kv_heads, bias, causal = len(piece.starts) // piece.kv_heads, piece.kv_heads, None, False
        else:
            keys, values, bias, causal = piece
            owners, kv_heads = keys.shape[:2]
        fanout, group = rows // owners, heads // kv_heads
        if causal or (bias is not None and tokens > FEW_TOKENS):  # packing would copy the mask for each query
            fanout = 1
            part, part_lse = _unpacked(query, keys, values, bias, causal, scale, softcap, fused)
        else:
            packed = query if fanout == 1 else query.reshape(owners, fanout, kv_heads, -1, width).transpose(1, 2)
            packed = packed.reshape(owners, kv_heads, -1, width)
            if bias is not None and (fanout > 1 or bias.shape[2] > 1):
                bias = bias[:, :, None].expand(-1, -1, group, tokens, -1)
                bias = bias.reshape(owners, fanout, *bias.shape[1:]).transpose(1, 2).flatten(2, 4)
            if isinstance(piece, Span):
                part, part_lse = _head_by_head(packed, piece, scale)
            elif not fused or not query.is_cpu:
                part, part_lse = _partial(packed, keys, values, bias, False, scale, softcap, fused)
            elif bias is None and keys.shape[2] >= SPLIT_FROM:
                part, part_lse = split_over_threads(packed, keys, values, scale)
            else:
                part, part_lse = flash_attention_cpu(packed, keys, values, attn_mask=bias, scale=scale)
        if fanout > 1:
            part = part.reshape(owners, kv_heads, fanout, -1).transpose(1, 2)
            part_lse = part_lse.reshape(owners, kv_heads, fanout, -1).transpose(1, 2)
        part, part_lse = part.reshape(rows, heads, tokens, -1).to(precise), part_lse.reshape(rows, heads, tokens, 1)
        if index == 0:
            output, lse = part, part_lse
        else:
            output = output.lerp(part, (part_lse - lse).sigmoid())
            if index + 1 < len(pieces) or sinks is not None:
                lse = lse.logaddexp(part_lse)
    return output if sinks is None else output * (lse - sinks.to(precise)[:, None, None]).sigmoid()


def split_over_threads(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    """The CPU kernel gives a thread whole heads. With few heads, splitting their keys keeps every thread busy."""
    rows, heads, slots, width = keys.shape
    threads = torch.get_num_threads()
    splits = min(threads // math.gcd(rows * heads, threads), slots // SHORTEST_SPLIT)
    if splits < 2 or rows * heads >= 4 * threads or query.shape[2] > 32:
        output, lse = flash_attention_cpu(query, keys, values, scale=scale)
        return output, lse
    step, bias = slots // splits, None
    length = slots - (splits - 1) * step
    if length > step:  # the splits overlap
        bias = query.new_zeros(1, splits, 1, length)
        bias[:, :-1, :, step:] = -torch.inf
    keys, values = keys.flatten(0, 1).unfold(1, length, step).mT, values.flatten(0, 1).unfold(1, length, step).mT
    copies = query.reshape(rows * heads, 1, -1, width).expand(-1, splits, -1, -1)
    outputs, lse = flash_attention_cpu(copies, keys, values, attn_mask=bias, scale=scale)
    return (outputs * lse.softmax(1).unsqueeze(3)).sum(1), lse.logcumsumexp(1)[:, -1]


def _head_by_head(query: Tensor, span: Span, scale: float) -> Partial:
    keys, values = span.slots.read()
    keys, values = keys.to(query.dtype).contiguous()[None, None], values.to(query.dtype).contiguous()[None, None]
    outputs, lses = [], []
    for own, start, length in zip(query.flatten(0, 1)[:, None, None], span.starts, span.lengths, strict=True):
        output, lse = flash_attention_cpu(
            own, keys.narrow(2, start, length), values.narrow(2, start, length), scale=scale
        )
        outputs.append(output)
        lses.append(lse)
    return torch.cat(outputs), torch.cat(lses)


def _unpacked(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    fused: bool,
) -> Partial:
    """Each key-value head counts as a row, because older kernels assume, unchecked, as many heads as the query has."""
    rows, kv_heads = len(query), keys.shape[1]
    group = query.shape[1] // kv_heads
    keys, values = (for_rows(each, rows).flatten(0, 1)[:, None].expand(-1, group, -1, -1) for each in (keys, values))
    if bias is not None:
        bias = bias.expand(rows, kv_heads, -1, -1).flatten(0, 1)[:, None]
    return _partial(query.reshape(-1, group, *query.shape[2:]), keys, values, bias, causal, scale, softcap, fused)


def _partial(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    fused: bool,
) -> Partial:
    tokens, slots = query.shape[2], keys.shape[2]
    if not fused:
        precise = torch.promote_types(query.dtype, torch.float32)
        scores = (query.to(precise) * scale) @ keys.to(precise).mT
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        if causal:
            bias = scores.new_full((tokens, slots), -torch.inf).triu(1)
        if bias is not None:
            scores = scores + bias
        return scores.softmax(3) @ values.to(precise), scores.logsumexp(3)
    if query.is_cpu:
        output, lse = flash_attention_cpu(query, keys, values, is_causal=causal, attn_mask=bias, scale=scale)
    elif bias is None and _can_flash(query, keys, values, causal):
        output, lse = flash_attention_cuda(query, keys, values, is_causal=causal, scale=scale)[:2]
    else:
        if bias is not None:  # the kernel needs aligned rows, and does not broadcast
            bias = pad(bias, (0, -slots % _CUDA_ALIGNMENT)).contiguous()[..., :slots].expand(*query.shape[:3], slots)
        output, lse = efficient_attention_cuda(query, keys, values, bias, True, is_causal=causal, scale=scale)[:2]
    return output, lse[:, :, :tokens]


def _can_flash(query: Tensor, keys: Tensor, values: Tensor, causal: bool) -> bool:
    call = torch.backends.cuda.SDPAParams(query, keys, values, None, 0.0, causal, False)
    return flash_attention_cuda is not None and torch.backends.cuda.can_use_flash_attention(call)
