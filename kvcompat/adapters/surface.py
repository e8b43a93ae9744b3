"""Every method and attribute that a release since 4.36 gave to `Cache`, in terms of a list of layers."""

from collections.abc import Callable, Iterator, MutableSequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kvcompat.adapters import callers, conversion, release, upstream
from kvcompat.adapters.foreign import Foreign, store_of
from kvcompat.adapters.layer import Layer, chosen_rows, crop_length, query_length, whole_number
from kvcompat.adapters.lists import TensorList
from kvcompat.errors import CacheError
from kvcompat.storage.base import Rows, Store

T = TypeVar("T")
_ATTENDING = Layer, upstream.AttentionLayer  # not a union, which torch 2.6 cannot compile
_OWN_CACHE_ATTRIBUTES = ("conv_states", "ssm_states", "recurrent_states", "conv_cache", "seqlen_offset")


class NoSuchLayer(CacheError, KeyError, IndexError):
    """Releases have raised both `KeyError` and `IndexError` for this."""

    __str__ = CacheError.__str__


class NoSuchState(CacheError, AttributeError):
    pass


class derived(Generic[T]):
    """A property that a subclass may overwrite with `self.name = value`, as it could on releases that lack it."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> T:
        return self if instance is None else self.compute(instance)  # type: ignore[return-value]


def _for_special_layers(name: str, layer_argument: int) -> Callable[..., Any]:
    """A method that only transformers' own layers serve: those of linear attention and of sparse attention."""

    def method(self: "Surface", *args: Any, **kwargs: Any) -> Any:
        index = args[layer_argument] if len(args) > layer_argument else kwargs.get("layer_idx")
        special = [each for each, layer in enumerate(self.layers) if not isinstance(layer, Layer)]
        if not hasattr(upstream.Cache, name):
            raise CacheError(f"no model of transformers {release.INSTALLED} has layers that {name}() applies to")
        if not special or (index is not None and index not in special):
            raise CacheError(
                f"{name}() needs a layer that holds more than keys and values; make the cache with config=model.config"
            )
        if layer_argument:
            self._fit_batch(args[0] if args else next(iter(kwargs.values())))
        elif not torch.compiler.is_compiling() and self._rows == 1:  # the state is read before any is written
            self._fit_batch(callers.hidden_states())
        return getattr(upstream.Cache, name)(self, *args, **kwargs)

    method.__name__ = name
    return method


class Surface(upstream.Cache):  # type: ignore[misc]
    layers: list[Any]
    layer_class_to_replicate: Any = None
    offloading = False
    only_non_sliding = False
    cache_processor = None
    _counted: int | None = None
    """`_seen_tokens`, once a subclass counts them itself."""

    # What the classes in `caches` provide.

    def _assign(self, index: int, side: int, tensor: Any) -> None:
        raise NotImplementedError

    def _drop_unused_layers(self) -> None:
        raise NotImplementedError

    def _select(self, rows: Rows) -> None:
        raise NotImplementedError

    def truncate(self, length: int) -> None:
        raise NotImplementedError

    # Layers and rows.

    def _stores(self) -> list[Store]:
        return [store_of(layer) for layer in self.layers]

    @property
    def _rows(self) -> int:
        return next(filter(None, (store_of(layer).rows for layer in self.layers)), 0)

    def _attending(self, index: int | None) -> Store | None:
        """The storage of that layer. Layer 0 stands for the whole model, so it yields to the first with tokens."""
        if index and index < 0:
            raise NoSuchLayer(f"layer_idx must be at least 0, not {index}")
        if not index:
            for layer in self.layers:
                if isinstance(layer, _ATTENDING):
                    return store_of(layer)
        return store_of(self.layers[index or 0]) if (index or 0) < len(self.layers) else None

    def _fit_batch(self, states: Any) -> None:
        if isinstance(states, Tensor) and len(states) > 1 and self._rows == 1:
            self._select(Rows.repeated(1, len(states)))

    def __len__(self) -> int:
        return 0 if conversion.COPIES_EVERY_CACHE and conversion.intercepts(self) else len(self.layers)

    def __bool__(self) -> bool:
        if type(self).__len__ is not Surface.__len__ or type(self).get_seq_length is not Surface.get_seq_length:
            return bool(self.get_seq_length())
        return any(store_of(layer).filled for layer in self.layers)

    def __getitem__(self, layer_idx: Any) -> Any:
        if isinstance(layer_idx, slice):
            return tuple(self[index] for index in range(len(self))[layer_idx])
        if not -len(self) <= layer_idx < len(self):
            raise NoSuchLayer(
                f"the cache has {len(self)} layers, so there is no layer {layer_idx}. If a model raised this, it takes "
                f"only tuples on transformers {release.INSTALLED}: pass `cache.to_legacy_cache() or None`, and read "
                "its output with DynamicCache.from_legacy_cache()"
            )
        store = store_of(self.layers[layer_idx])
        return store.tensor(0), store.tensor(1)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _OWN_CACHE_ATTRIBUTES:
            raise NoSuchState(
                f"this model keeps its {name} in a cache class of its own on transformers {release.INSTALLED}; "
                "pass no cache, or upgrade to 5.5 or newer and use DynamicCache(config=model.config)"
            )
        if isinstance(self, torch.nn.Module):  # 4.44 to 4.49
            return torch.nn.Module.__getattr__(self, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    # The list API.

    @property
    def key_cache(self) -> MutableSequence[Any]:
        return TensorList(self, 0)

    @key_cache.setter
    def key_cache(self, tensors: Any) -> None:
        TensorList(self, 0).replace(tensors)

    @property
    def value_cache(self) -> MutableSequence[Any]:
        return TensorList(self, 1)

    @value_cache.setter
    def value_cache(self, tensors: Any) -> None:
        TensorList(self, 1).replace(tensors)

    @property
    def _seen_tokens(self) -> int:
        return Surface.get_seq_length(self) if self._counted is None else self._counted

    @_seen_tokens.setter
    def _seen_tokens(self, count: int) -> None:
        self._counted = count

    seen_tokens = _seen_tokens

    def to_legacy_cache(self) -> tuple[Any, ...]:
        return tuple(self[index] for index in range(len(self.key_cache)))

    # Lengths.

    def get_seq_length(self, layer_idx: int | None = 0, cache_position: Tensor | None = None) -> int:
        store = self._attending(layer_idx)
        if store is None:
            return 0
        return int(store.seen) if isinstance(store, Foreign) and not torch.compiler.is_compiling() else store.seen

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.get_seq_length(layer_idx)

    @conversion.resuming
    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        """The most tokens that the cache, or that layer, holds; None if there is no limit."""
        if layer_idx is None or layer_idx >= len(self.layers):
            return None
        layer = self.layers[layer_idx]
        limit: int | None = (getattr(layer, "get_max_length", None) or layer.get_max_cache_shape)()
        return None if limit == -1 else limit

    def get_max_cache_shape(self, layer_idx: int | None = None) -> int | None:
        return self.get_max_length() if layer_idx is None else self.get_max_length(layer_idx)

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        limit, seen = self.get_max_cache_shape(), self.get_seq_length(layer_idx)
        return seen if limit is None or seen + new_seq_length <= limit else limit - new_seq_length

    def get_mask_sizes(self, query: Any = None, layer_idx: int = 0, **named: Any) -> tuple[int, int]:
        """How many keys the next update of that layer returns, and the column of the first."""
        query = next(iter(named.values())) if query is None else query  # `cache_position` or `query_length`
        store, tokens = self._attending(layer_idx), query_length(query)
        if isinstance(store, Foreign) and store.attends:
            sizes: tuple[int, int] = store.layer.get_mask_sizes(query)
            return sizes
        if store is None or isinstance(store, Foreign) or not store.used:  # a subclass may keep its tokens elsewhere
            held = self.get_usable_length(tokens, layer_idx) if self.get_seq_length(layer_idx) else 0
            return held + tokens, self.get_seq_length(layer_idx) - held
        slots, first = store.span(tokens)
        return slots, first + self.get_seq_length(layer_idx) - store.seen  # a subclass may count what it evicted

    # Rollback and rows.

    def crop(self, amount: Any = None, **named: Any) -> None:
        """Keep the first `amount` tokens or, if it is negative, drop that many from the end."""
        amount = next(iter(named.values())) if amount is None and len(named) == 1 else amount
        self.truncate(crop_length(amount, self.get_seq_length()))

    def batch_select_indices(self, indices: Any) -> None:
        if self._rows:
            self._select(chosen_rows(indices, self._rows))

    def reorder_cache(self, beam_idx: Any) -> None:
        if self._rows:
            self._select(chosen_rows(beam_idx, self._rows))

    def batch_repeat_interleave(self, repeats: int) -> None:
        repeats = whole_number(repeats, "repeats", 1)
        if self._rows:
            self._select(Rows.repeated(self._rows, repeats))

    # What kind of layers there are.

    is_sliding = derived(lambda self: [getattr(layer, "is_sliding", False) for layer in self.layers])
    is_dummy = derived(lambda self: [isinstance(layer, upstream.DummyLayer) for layer in self.layers])
    is_linear = derived(
        lambda self: [
            isinstance(layer, upstream.LinearLayer) and not isinstance(layer, upstream.AttentionLayer)
            for layer in self.layers
        ]
    )
    is_compileable: Any = False
    is_croppable: Any = derived(lambda self: all(getattr(layer, "is_croppable", True) for layer in self.layers))
    is_initialized = derived(
        lambda self: {layer.is_initialized for layer in self.layers if isinstance(layer, _ATTENDING)} == {True}
    )
    num_hidden_layers = derived(lambda self: len(self.layers))
    batch_size = derived(lambda self: self._rows or -1)
    max_batch_size: Any = derived(lambda self: None)
    max_cache_len: Any = derived(lambda self: self.get_max_length())

    def early_initialization(self, batch_size: int, num_heads: Any, head_dim: Any, dtype: Any, device: Any) -> None:
        """Allocate a static cache now, not at its first update."""
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Layer):
                heads, width = (each if isinstance(each, int) else each[index] for each in (num_heads, head_dim))
                layer.lazy_initialization(torch.empty(batch_size, heads, 0, width, dtype=dtype, device=device))

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        if not (only_non_sliding and self.is_sliding[layer_idx]):
            store_of(self.layers[layer_idx]).offload()

    def prefetch(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        """An offloaded layer comes back with its next update."""

    # Layers that hold more than keys and values.

    def activate_past_recording(self, **kwargs: Any) -> None:
        for layer in self.layers:
            if hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording(**kwargs)

    def is_recording_past(self, layer_idx: int) -> bool:
        return layer_idx < len(self.layers) and getattr(self.layers[layer_idx], "record_past", False)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        chosen = range(len(self.layers)) if layer_idx is None else [layer_idx]
        recording = (self.layers[index] for index in chosen if self.is_recording_past(index))
        return max((getattr(layer, "recurrent_states_to_keep", 0) for layer in recording), default=0)

    has_previous_state = _for_special_layers("has_previous_state", 0)
    get_conv_state = _for_special_layers("get_conv_state", 0)
    get_recurrent_state = _for_special_layers("get_recurrent_state", 0)
    get_compression_tail = _for_special_layers("get_compression_tail", 0)
    increase_count = _for_special_layers("increase_count", 0)
    update_conv_state = _for_special_layers("update_conv_state", 1)
    update_recurrent_state = _for_special_layers("update_recurrent_state", 1)
    update_compressed_states = _for_special_layers("update_compressed_states", 1)
    update_indexer = _for_special_layers("update_indexer", 1)
