"""`Policy`: the settings of a cache, and what it does with new keys. This one keeps every token as it is."""

from dataclasses import dataclass, fields
from typing import ClassVar

import torch
from torch import Tensor

from kvcompat.adapters import widths
from kvcompat.adapters.layer import DynamicLayer, Layer
from kvcompat.adapters.upstream import Inputs
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.lazy import SpansView
from kvcompat.caches.state import CacheState, Step
from kvcompat.storage.growing import GrowingTail
from kvcompat.storage.layer import LayerStore, dense
from kvcompat.storage.tensors import Pair


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A policy never changes. Its fields are the settings that a saved cache is made again from."""

    offloading: bool = False
    only_non_sliding: bool = True

    lossless: ClassVar[bool] = True
    """Whether it grows without limit and keeps tokens as they are, so that rows can be computed apart or share them."""
    runs_compiled: ClassVar[bool] = True
    """Whether it works in a model that went through `torch.compile`."""
    acts_on_prompt: ClassVar[bool] = False
    """Whether it acts at the end of the prompt, so that no forward pass may run across that."""
    sets_positions: ClassVar[bool] = False
    """Whether it gives the model positions of its own, in place of those of the text."""
    grows_by_layer: ClassVar[bool] = False
    """Whether each layer of a one-row cache takes a larger batch in its own update, and not all together before."""

    def settings(self, state: CacheState) -> dict[str, object]:
        changed = (each for each in fields(self) if each.compare and getattr(self, each.name) != each.default)
        return {each.name: getattr(self, each.name) for each in changed}

    def new_layer(self, window: int | None) -> Layer:
        return DynamicLayer(LayerStore(GrowingTail(widths.applied_window(window)), window))

    @property
    def max_length(self) -> int | None:
        """The most tokens that the cache holds."""
        return None

    @property
    def record_limit(self) -> int | None:
        """How many tokens to record one by one, if the cache must stay in constant memory."""
        return None

    @property
    def compile_error(self) -> str | None:
        """Why the cache cannot work in a model that went through `torch.compile`."""
        return None if self.runs_compiled else "this cache has to see each call of attention"

    @property
    def takes_drafts(self) -> bool:
        """Whether the tokens of the last step can always be taken back."""
        return True

    @property
    def chunk_size(self) -> int | None:
        """If the cache evicts within a prompt: how many tokens `generate` should feed at a time."""
        return None

    def stacked(self, rows: int, length: int) -> "Policy":
        """The policy for a stack of caches, of that many rows, of which the largest may hold `length` tokens."""
        return self

    def check_size(self, rows: int, tokens: int) -> None:
        """Refuse a batch that cannot fit. `tokens` includes those that are held."""

    def shares_padded_rows(self, state: CacheState) -> bool:
        """Whether left-padded rows can read one unpadded copy of what the cache holds."""
        return self.lossless and not self.offloading and not state.natives()

    def only_appends(self, state: CacheState) -> bool:
        """Whether a decoding step only appends and attends until its `finish`, so that a replay can stand for it."""
        return not self.offloading

    def may_cut_evicted(self, state: CacheState, length: int, prompt_length: int) -> bool:
        """Whether a prompt that shares `length` tokens with a compressed text should start from what it kept."""
        return False

    def begin(self, state: CacheState, context: ForwardContext) -> Step:
        """Called before a forward pass of an attached model. It may refuse, or change `context.inputs`."""
        return self

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        """Add one layer's keys and values, and return what its queries attend to."""
        if not store.spans and "sliding_window" not in options and store.lossless:
            return store.tail.append(keys, values)
        context, seen, tail = state.context, store.tail.seen, store.tail
        first, stop = 0 if tail.window is None else tail.first_visible(seen), seen + keys.shape[2]
        lazy = context is not None and context.is_private and not (context.signature.prefix or self.offloading)
        if "sliding_window" in options and (window := widths.stated_window(options)):
            first, lazy = max(stop - widths.cut_width(window, seen, keys.shape[2]), 0), False
        lazy = lazy and not torch.compiler.is_compiling()
        if not lazy:
            store.unshare()
        kv = store.append(keys, values)
        return SpansView(kv, first, stop).stand_ins(keys, values) if lazy and kv.spans else dense(kv, first, stop)

    def finish(self, state: CacheState, context: ForwardContext) -> None:
        """Called after a forward pass of an attached model that has succeeded."""
