"""`cache.layers[i]`: one of our storages, with the face of a transformers layer."""

from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters import upstream
from kvcompat.errors import CacheError
from kvcompat.storage import journal
from kvcompat.storage.base import Pair, Rows, Store, check_pair
from kvcompat.storage.fixed import Fixed


def query_length(query: int | Tensor) -> int:
    """Up to 5.3 `get_mask_sizes` gets the tokens' positions, and later their number."""
    return query.shape[0] if isinstance(query, Tensor) and query.ndim else query  # type: ignore[return-value]


def crop_length(amount: int | Tensor, seen: int) -> int:
    """The length that `crop(amount)` leaves."""
    amount = whole_number(amount, "the argument of crop")
    if amount == 0:
        return 0 if upstream.ZERO_CROP_EMPTIES else seen
    return amount if amount > 0 else max(seen + amount, 0)


def whole_number(value: Any, name: str, least: int | None = None) -> int:
    if (
        isinstance(value, bool)
        or not hasattr(value, "__index__")
        or (torch.is_tensor(value) and value.is_floating_point())
    ):
        raise CacheError(f"{name} must be a whole number, not {value!r}")
    if least is not None and value < least:
        raise CacheError(f"{name} must be at least {least}, not {value}")
    return int(value)


def chosen_rows(indices: Any, rows: int) -> Rows:
    """Indices, a boolean mask or a slice, checked against a batch of `rows`."""
    try:
        picks = torch.arange(rows)[indices.cpu() if isinstance(indices, Tensor) else indices]
    except (IndexError, TypeError, RuntimeError) as error:
        raise CacheError(f"these indices do not fit the cache's batch of {rows} rows: {error}") from None
    if picks.ndim != 1 or not len(picks):
        raise CacheError("rows are chosen by a one-dimensional list of at least one index; to drop all, use reset()")
    on_device = isinstance(indices, Tensor) and indices.is_cuda
    return Rows(picks.tolist(), picks.to(indices.device) if on_device else picks)


def shorten(store: Store, length: int) -> None:
    if length == 0:
        store.reset()
    elif length < store.seen:
        store.truncate(length)


def check_rollback(store: Store, length: int) -> None:
    obstacle = store.obstacle(length) if 0 < length < store.seen else None
    if obstacle:
        raise CacheError(f"cannot roll back from {store.seen} to {length} tokens: {obstacle}")


class Layer(upstream.DynamicLayer):  # type: ignore[misc]
    is_croppable = True
    supports_early_init = True

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def store(self) -> Store:
        if journal.OPEN:
            journal.touch(self._store)
        return self._store

    def __repr__(self) -> str:
        return f"Layer({type(self._store).__name__.lower()}, tokens={self._store.seen}, window={self.sliding_window})"

    @property
    def keys(self) -> Any:
        return self.store.tensor(0)

    @keys.setter
    def keys(self, tensor: Any) -> None:
        self.store.assign(0, tensor)

    @property
    def values(self) -> Any:
        return self.store.tensor(1)

    @values.setter
    def values(self, tensor: Any) -> None:
        self.store.assign(1, tensor)

    @property
    def is_initialized(self) -> bool:
        return self.store.used

    @is_initialized.setter
    def is_initialized(self, value: bool) -> None:
        """Code for transformers' layers sets this after it assigns tensors. Here it follows from them."""

    @property
    def is_sliding(self) -> bool:
        return self._store.window is not None

    @property
    def is_compileable(self) -> bool:
        return isinstance(self._store, Fixed)

    @property
    def sliding_window(self) -> int | None:
        return self._store.window

    @property
    def cumulative_length(self) -> int:
        return self.store.seen

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dtype") and self.is_initialized:
            return getattr(self.keys, name)
        if name == "max_cache_len" and isinstance(self._store, Fixed):
            return self._store.size
        if name in ("batch_size", "max_batch_size") and isinstance(self._store, Fixed):
            return self._store.max_rows or self._store.rows
        raise AttributeError(f"a cache layer has no attribute {name!r}")

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor | None = None) -> None:
        if isinstance(self._store, Fixed) and not self._store.used:
            self._store.reserve(key_states, key_states if value_states is None else value_states)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Pair:
        check_pair(key_states, value_states)
        return self.store.update(key_states, value_states)

    def get_seq_length(self, cache_position: Tensor | None = None) -> int:
        return self.store.seen

    def get_mask_sizes(self, query_length_: int | Tensor, /) -> tuple[int, int]:
        return self.store.span(query_length(query_length_))

    def get_max_length(self) -> int | None:
        return self._store.size if isinstance(self._store, Fixed) else self._store.window

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.store.reset()

    def crop(self, amount: int) -> None:
        length = crop_length(amount, self.store.seen)
        check_rollback(self.store, length)
        shorten(self.store, length)

    def batch_select_indices(self, indices: Any) -> None:
        if self.store.rows:
            self.store.select(chosen_rows(indices, self.store.rows))

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.store.select(Rows.repeated(self.store.rows, whole_number(repeats, "repeats", 1)))

    def offload(self) -> None:
        self.store.offload()

    def prefetch(self) -> None:
        """An offloaded layer comes back with its next update."""
