"""`cache.layers[i]`: one of our stores, with the interface of a transformers layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from kvcompat.adapters import callers, namesakes
from kvcompat.adapters.arguments import chosen_rows, crop_length, query_length, whole_number
from kvcompat.errors import CacheError
from kvcompat.storage import journal
from kvcompat.storage.fixed import FixedTail
from kvcompat.storage.layer import LayerStore, dense
from kvcompat.storage.tensors import Pair, Rows, check_pair


class Layer:
    """One layer of a kvcompat cache. Its tensors are (rows, kv_heads, tokens, head_dim)."""

    is_croppable = True
    is_compileable = False
    supports_early_init = True

    def __init__(self, store: LayerStore) -> None:
        self.store = store

    def noted_store(self) -> LayerStore:
        """The store, once gradient checkpointing has noted its state."""
        if journal.OPEN:
            journal.touch(self.store, self.store.snapshot)
        return self.store

    def __repr__(self) -> str:
        return f"{type(self).__name__}(tokens={self.store.seen}, window={self.sliding_window})"

    @property
    def keys(self) -> Tensor:
        """The keys that the next token attends to; None before the first update."""
        return cast(Tensor, self.noted_store().shown()[0])

    @keys.setter
    def keys(self, tensor: Tensor) -> None:
        self.noted_store().assign("keys", tensor)

    @property
    def values(self) -> Tensor:
        """The values that go with `keys`."""
        return cast(Tensor, self.noted_store().shown()[1])

    @values.setter
    def values(self, tensor: Tensor) -> None:
        self.noted_store().assign("values", tensor)

    @property
    def is_initialized(self) -> bool:
        """Whether the layer has tensors."""
        return any(self.noted_store().has())

    @is_initialized.setter
    def is_initialized(self, value: bool) -> None:
        """Code for transformers' layers sets this after it assigns tensors. Here it follows from them."""

    @property
    def sliding_window(self) -> int | None:
        """The window that the layer keeps, if it keeps only that."""
        return self.store.tail.window

    @property
    def is_sliding(self) -> bool:
        """Whether it has a `sliding_window`."""
        return self.store.tail.window is not None

    @property
    def cumulative_length(self) -> int | Tensor:
        """The tokens seen."""
        return self.get_seq_length()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("device", "dtype") and self.is_initialized:
                return getattr(self.keys, name)
            raise AttributeError(f"a cache layer has no attribute {name!r}")

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor | None = None) -> None:
        """Allocate for tensors like these. Only a static layer has anything to do."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object) -> Pair:
        """Add keys and values to this layer alone, and return those that they attend to."""
        check_pair(key_states, value_states)
        store = self.noted_store()
        store.unshare()
        first, kv = store.tail.first_visible(store.seen), store.append(key_states, value_states)
        return dense(kv, first, store.seen) if kv.spans else (kv.keys, kv.values)

    def get_seq_length(self, cache_position: Tensor | None = None) -> int:
        """The tokens seen, whatever was evicted."""
        return self.noted_store().seen

    def get_mask_sizes(self, query: int | Tensor, /) -> tuple[int, int]:
        """How many keys the next update returns, and the column of the first."""
        return self.noted_store().tail.mask_sizes(query_length(query))

    def get_max_length(self) -> int | None:
        """The most tokens that the layer holds; None if there is no limit."""
        return self.sliding_window

    def get_max_cache_shape(self) -> int | None:
        """An older name of `get_max_length`."""
        return self.get_max_length()

    def reset(self) -> None:
        """Empty the layer."""
        self.noted_store().reset()
        self.store.editing().replaced_from = 0

    def crop(self, amount: int) -> None:
        """Keep the first `amount` tokens or, if it is negative, drop that many from the end."""
        store = self.noted_store()
        length = crop_length(amount, store.seen)
        if error := store.rollback_error(length):
            raise CacheError(f"cannot roll back from {store.seen} to {length} tokens: {error}")
        store.truncate(length)
        store.editing().replaced_from = min(store.editing().replaced_from, length)

    def batch_select_indices(self, indices: Tensor | Sequence[int] | slice) -> None:
        """Keep these rows, in this order."""
        if self.store.rows:
            self.noted_store().plan_select(chosen_rows(indices, self.store.rows))()
            self.store.editing().moved_rows = True

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeat each row."""
        self.batch_select_indices(Rows.repeated(self.store.rows, whole_number(repeats, "repeats", 1)).picks)

    def offload(self) -> None:
        """Move to host memory until the next update."""
        self.noted_store().to(torch.device("cpu"))

    def prefetch(self) -> None:
        """An offloaded layer comes back with its next update."""


class DynamicLayer(Layer, namesakes.DynamicLayer):
    """A layer of any cache but a static one."""


class StaticLayer(Layer, namesakes.StaticLayer):
    """A layer of a static cache. While it is empty, `keys` and `values` are its whole allocation."""

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        """True, except to the check by which 4.57 refuses drafts to static layers. These can take them back."""
        return torch.compiler.is_compiling() or not callers.is_draft_check()

    @property
    def tail(self) -> FixedTail:
        return cast(FixedTail, self.noted_store().tail)

    @property
    def max_cache_len(self) -> int:
        """The slots that it has for each head."""
        return self.tail.size

    @property
    def max_batch_size(self) -> int:
        """The rows that it has room for."""
        return self.tail.max_rows or len(self.tail.memory[0] if self.tail.memory else ())

    batch_size = max_batch_size

    @property
    def cumulative_length(self) -> Tensor:
        """The tokens seen, as the live tensor that exported modules write to."""
        self.tail.length_is_newer = True
        return self.tail.length

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor | None = None) -> None:
        if not self.tail.memory:
            self.tail.reserve(key_states, key_states if value_states is None else value_states)

    def get_max_length(self) -> int | None:
        return self.tail.size


class StaticSlidingWindowLayer(StaticLayer, namesakes.StaticSlidingWindowLayer):
    """A static layer that holds only its window."""
