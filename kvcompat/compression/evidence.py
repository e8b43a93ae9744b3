"""What a scorer is given, and the pieces that scorers have in common."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK_NUMBERS = 2**20
"""How many attention weights exist at once."""
_PROTECTED = 2.0**40


class Evidence(NamedTuple):
    """One row of one layer. Slots are in the order of the text; a head that holds fewer has empty slots."""

    keys: Tensor
    """(kv_heads, slots, head_dim), after the rotary embedding."""
    values: Tensor
    positions: Tensor
    """(kv_heads, slots): where each token stands in the row, padding included; -1 in an empty slot."""
    queries: Tensor
    """(heads, tokens, head_dim): those of the latest tokens."""
    query_positions: Tensor
    """(tokens,)"""
    scale: float
    earlier: Tensor
    """(kv_heads, slots): the scores of the last eviction, if the method accumulates; 0 for newer tokens."""
    kept: int
    """How many slots a head will keep, on average."""
    window: int | None = None
    """The model's sliding window in this layer."""

    def attention(self) -> Iterator[Tensor]:
        """The queries' attention weights, a few queries at a time: (kv_heads, group, queries, slots)."""
        kv_heads, slots, _ = self.keys.shape
        keys, queries = self.keys.float().mT, self.queries.unflatten(0, (kv_heads, -1))  # type: ignore[no-untyped-call]
        size = max(_BLOCK_NUMBERS // (len(self.queries) * slots), 8)
        positions = self.positions[:, None, None]
        for block, own in zip(queries.split(size, 2), self.query_positions[:, None].split(size), strict=True):  # type: ignore[no-untyped-call]
            hidden = (positions > own) | (
                positions < (0 if self.window is None else (own - self.window + 1).clamp(min=0))
            )
            logits = ((block.float() * self.scale).flatten(1, 2) @ keys).unflatten(1, block.shape[1:3])
            yield logits.masked_fill_(hidden, torch.finfo(logits.dtype).min).softmax(3)

    def received(self) -> Tensor:
        """(kv_heads, slots): the attention that each key gets, summed over the queries, averaged over its group."""
        total = torch.zeros_like(self.earlier)
        for weights in self.attention():
            total += weights.sum(2).mean(1)
        return total

    def ranks(self) -> tuple[Tensor, Tensor]:
        """How many held tokens come before each slot, and how many after it."""
        before = (self.positions >= 0).cumsum(1) - 1
        return before, before[:, -1:] - before


Scorer = Callable[[Evidence], Tensor]
"""Returns (kv_heads, slots). The highest scores are kept."""


def protect(scores: Tensor, evidence: Evidence, first: int = 0, last: int = 0) -> Tensor:
    """Lift the `first` tokens above all, and then the `last` ones, the newest highest."""
    before, after = evidence.ranks()
    scores = torch.where(after < last, _PROTECTED / (after + 1), scores)
    return torch.where(before < first, 2 * _PROTECTED, scores)
