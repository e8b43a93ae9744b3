"""`ForwardContext`: everything that one forward pass of an attached model knows."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from kvcompat.adapters.attention import OwnAttention
from kvcompat.adapters.inputs import Signature, new_tokens
from kvcompat.adapters.upstream import Inputs, Model, Output
from kvcompat.caches.lazy import LayerView
from kvcompat.errors import CacheError
from kvcompat.storage.batch import Batch


@dataclass(eq=False)
class ForwardContext:
    """`attach` makes one for each forward pass that has a cache."""

    model: Model
    signature: Signature
    inputs: Inputs
    """The arguments of `forward`, without the cache. A policy may change them before the pass begins."""
    cache: object
    seen: int
    """How many tokens the cache had before the pass."""
    backend_error: str | None
    """Why the model's attention cannot go through the attention backend, if it cannot."""
    is_private: bool
    """Whether only the model's own code runs, so that it may be handed lazy tensors."""
    prompt_length: int = 0
    """Where the prompt ends, if the pass is one of `generate`."""
    fast: bool = False
    """See `attach`."""
    needs_backend: bool = False
    """Whether attention must go through the backend, because the keys alone do not say what each query sees."""
    implementation: str | None = None
    """The model's implementation of attention, if it goes through the backend in this pass."""
    has_lazy_masks: bool = False
    """Whether the model gets a `LazyMask` in place of a causal mask."""
    captured: Batch | None = None
    """In a pass that a graph may record, the batch whose padding and length are on the device."""
    transformed: LayerView | None = None
    """An evicted layer whose keys the model is working on, so that they will reach the backend as tensors."""
    own_attention: dict[int, OwnAttention] = field(default_factory=dict)
    """What each kind of attention module would call, by the id of its config. Reading a config is slow."""
    lookahead: list[tuple[int, int] | None] = field(default_factory=list)
    """For each mask that the model has built, the range of the pass's tokens in which some attend to later ones."""
    _batches: list[tuple[Tensor | None, Batch]] = field(default_factory=list)

    @property
    def tokens(self) -> Tensor:
        """The decoder's ids or embeddings."""
        tokens = new_tokens(self.inputs, self.signature.prefix)
        if tokens is None:
            raise CacheError(f"{type(self.cache).__name__} needs input_ids or inputs_embeds of a decoder")
        return tokens

    @cached_property
    def batch(self) -> Batch:
        """The padding, as the inputs give it."""
        mask, tokens = self.inputs.get(f"{self.signature.prefix}attention_mask"), self.tokens
        if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 2):
            raise CacheError(f"{type(self.cache).__name__} needs a two-dimensional attention_mask, or none")
        return self.batch_of(mask, len(tokens), self.seen + tokens.shape[1])

    def batch_of(self, mask: Tensor | None, rows: int, length: int) -> Batch:
        """Read a padding mask, or the mask of one query, once for all layers. Columns before its own are hidden."""
        for known, batch in self._batches:
            if known is mask and batch.length == length and len(batch.starts) == rows:
                return batch
        real = mask if mask is None or mask.ndim == 2 else mask[:, 0, 0]
        if real is not None and real.shape[1] != length:
            real = torch.nn.functional.pad(real, (length - real.shape[1], 0))
        batch = Batch.of(real, rows, length, self.tokens.device if mask is None else mask.device)
        batch.fast = self.fast
        self._batches.append((mask, batch))
        return batch

    def require_backend(self, feature: str) -> None:
        if self.backend_error:
            raise CacheError(f"{feature} {self.backend_error}")
        self.needs_backend = True

    def run_model(self, inputs: Inputs, cache: object) -> Output:
        """Another forward pass of the same model, with another cache."""
        assert self.signature.keyword is not None
        return type(self.model).forward(self.model, **inputs, **{self.signature.keyword: cache})


CURRENT: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)
"""The pass that is running. The attention interface has no argument by which it could be handed down."""
