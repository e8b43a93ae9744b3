"""torch's fused attention kernels, in the form that also returns each query's log-sum-exp."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from kvcompat.attention.masks import lowest
from kvcompat.storage.base import needs_grad

Partial = tuple[Tensor, Tensor]
"""Attention over some of the keys: the output, and the log-sum-exp of the scores, with a last axis of 1."""

CALL_COST = 32_768
"""One more kernel call costs about as much as reading this many numbers of keys."""
SHORTEST_PIECE, SHORTEST_CUT = 512, 2560
_CUDA_ALIGNMENT = 16


def available(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    """No gradient flows through these kernels' log-sum-exp."""
    if needs_grad(query, keys, values) or query.dtype == torch.float64:
        return False
    if query.is_cuda:
        return keys.shape[-1] % 8 == 0 and values.shape[-1] % 8 == 0
    return query.is_cpu and keys.shape[-1] == values.shape[-1]


def partial(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Partial:
    if query.is_cuda:
        return _on_cuda(query, keys, values, bias, scale)
    pieces = 1 if bias is not None else pieces_for(query, keys)
    if pieces > 1:
        output, lse = in_pieces(query, keys, values, scale, pieces)
        return output, lse.logcumsumexp(1)[:, -1].view(*query.shape[:3], 1)
    output, lse = _on_cpu(query, keys, values, bias, scale)
    return output, lse.unsqueeze(3)


def merged(first: Partial, second: Partial) -> Tensor:
    share = (second[1] - first[1]).sigmoid_()
    return first[0].float().lerp(second[0].float(), share).to(first[0].dtype)


def pieces_for(query: Tensor, keys: Tensor) -> int:
    """The CPU kernel gives a thread whole heads. With few heads, cutting their keys keeps every thread busy."""
    rows, heads, slots, _ = keys.shape
    if slots < SHORTEST_CUT or query.shape[1] != heads or query.shape[2] > 32:
        return 1
    threads = torch.get_num_threads()
    if rows * heads >= 4 * threads:
        return 1
    return min(threads // math.gcd(rows * heads, threads), slots // SHORTEST_PIECE)


def _on_cpu(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Partial:
    # The kernel does not check this, and would read the wrong numbers.
    query, keys, values = (each if each.stride(3) == 1 else each.contiguous() for each in (query, keys, values))
    return torch._scaled_dot_product_flash_attention_for_cpu(query, keys, values, attn_mask=bias, scale=scale)


def in_pieces(query: Tensor, keys: Tensor, values: Tensor, scale: float, pieces: int) -> tuple[Tensor, Tensor]:
    """The output, and each piece's log-sum-exp. Where the slots do not divide, a bias hides the pieces' overlap."""
    rows, heads, slots, width = keys.shape
    step = slots // pieces
    length = slots - (pieces - 1) * step
    keys, values = (side.flatten(0, 1).unfold(1, length, step).mT for side in (keys, values))
    bias = _overlap(pieces, step, length, query.dtype) if length > step else None
    copies = query.reshape(rows * heads, 1, -1, width).expand(-1, pieces, -1, -1)
    outputs, lse = _on_cpu(copies, keys, values, bias, scale)
    return (outputs * lse.softmax(1).unsqueeze(3)).sum(1).to(query.dtype).view(query.shape), lse


@lru_cache(maxsize=32)
def _overlap(pieces: int, step: int, length: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        bias = torch.zeros(1, pieces, 1, length, dtype=dtype, device="cpu")
        bias[:, :-1, :, step:] = lowest(dtype)
    return bias


def _on_cuda(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Partial:
    tokens, slots = query.shape[2], keys.shape[2]
    if bias is not None:  # the kernel needs aligned rows, and does not broadcast
        aligned = torch.nn.functional.pad(bias, (0, -slots % _CUDA_ALIGNMENT)).contiguous()
        bias = aligned[..., :slots].expand(*query.shape[:3], slots)
    output, lse, _, _ = torch._scaled_dot_product_efficient_attention(query, keys, values, bias, True, scale=scale)
    return output, lse[:, :, :tokens, None]
