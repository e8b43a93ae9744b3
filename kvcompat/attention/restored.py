"""Attention over an evicted layer for a model that needs every column to be there.

Some models work on their keys between the cache and its attention: latent attention expands them, for one. Others add
a bias for each column. They get the layer with zeros in the evicted columns, and the seam hides those columns.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kvcompat.attention.masks import bias_of
from kvcompat.errors import CacheError
from kvcompat.storage.evicting import Evicting

if TYPE_CHECKING:
    from kvcompat.attention.seam import Call

UNREACHABLE = (
    "this model attends to its cached keys where evicted tokens cannot be hidden; use DynamicCache or QuantizedCache"
)


class Restored:
    """It lives for one layer of one step."""

    def __init__(self, store: Evicting) -> None:
        keys, values, columns, _ = store.candidates()
        self.columns = store.seen
        slots = columns.masked_fill(columns < 0, store.seen)[..., None]  # empty slots go to a spare column
        self.keys, self.values, held = (
            each.new_zeros(*each.shape[:2], store.seen + 1, each.shape[3]).scatter(2, slots.expand_as(each), each)[
                :, :, :-1
            ]
            for each in (keys, values, slots >= 0)
        )
        self.held = None if store.body is None else held.mT
        self.reader: nn.Module | None = None
        """The attention module that has used the keys."""

    def attend(self, call: "Call", keys: Tensor, values: Tensor) -> Any:
        """`keys` and `values` are what the model has made of ours."""
        if keys.ndim != 4 or keys.shape[2] != self.columns or not call.readable_mask(self.columns):
            raise CacheError(UNREACHABLE)
        self.reader, mask, query = call.module, call.mask, call.query
        if self.held is None:
            return call.own(keys, values, mask)
        if mask is None:
            tokens = query.shape[2]
            mask = self.held.new_ones(1, 1, tokens, self.columns).tril(self.columns - tokens)
        bias = (bias_of(mask, query.dtype) if mask.dtype == torch.bool else mask)[..., : self.columns]
        held = self.held.repeat_interleave(query.shape[1] // self.held.shape[1], 1)
        return call.own(keys, values, torch.where(held, bias, torch.finfo(bias.dtype).min))
