"""Hashes of tensors that read every byte, on the tensor's own device, and are the same on every device."""

import hashlib

import torch
from torch import Tensor

_ROW_WORDS = 509
"""A prime, so that the rows of the table below do not line up with those of a weight."""
_HASHED_WHOLE = 2**15
_TOKENS_AT_ONCE = 1024


def text_digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def tensor_digest(tensor: Tensor) -> str:
    """It takes about as long as multiplying a vector by the tensor.

    A large tensor is laid out as a table of 64-bit words, and the wrapping sums of its rows and of its columns are
    hashed in its place. A change goes unnoticed only if it cancels exactly in every row and in every column.
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8) if tensor.numel() else torch.zeros(0).byte()
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    while len(data) > _HASHED_WHOLE:
        whole = len(data) - len(data) % (8 * _ROW_WORDS)
        table = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _ROW_WORDS)
        data = torch.cat([torch.cat([table.sum(1), table.sum(0)]).view(torch.uint8), data[whole:]])
    digest.update(data.cpu().numpy().data)
    return digest.hexdigest()[:32]


def scrambled(numbers: Tensor) -> Tensor:
    """Mix the bits of 64-bit integers, so that differences do not cancel in a sum."""
    for _ in range(3):
        numbers = (numbers ^ ((numbers >> 32) & 0xFFFFFFFF)) * 0x5851F42D4C957F2D + 1
    return numbers


def vector_hashes(vectors: Tensor) -> Tensor:
    """A 64-bit hash of each vector of a (rows, tokens, width) tensor."""
    words = vectors.detach().contiguous().view(torch.int16 if vectors.element_size() == 2 else torch.int32)
    factors = scrambled(torch.arange(words.shape[2], device=words.device) + vectors.element_size() * 2**32) | 1
    return scrambled(torch.cat([(part * factors).sum(2) for part in torch.split(words, _TOKENS_AT_ONCE, 1)], 1))


def prefix_hash(codes: Tensor, start: int) -> Tensor:
    """(rows, 1): a hash of columns from `start` on. That of more columns is the sum of those of their parts."""
    columns = torch.arange(start, start + codes.shape[1], device=codes.device)
    return scrambled(codes.long() + (columns << 32)).sum(1, keepdim=True)
