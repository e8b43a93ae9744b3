"""Every method and attribute that a release of transformers since 4.36 gave to `Cache`, but for `update`."""

import copy
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from kvcompat.adapters import callers, conversion, namesakes, release, upstream
from kvcompat.adapters.arguments import chosen_rows, crop_length, query_length, whole_number
from kvcompat.adapters.layer import Layer
from kvcompat.adapters.lists import TensorList
from kvcompat.adapters.native import NativeLayer
from kvcompat.caches.policy import Policy
from kvcompat.caches.state import CacheState, NoSuchLayer, new_state
from kvcompat.errors import CacheError
from kvcompat.storage import journal
from kvcompat.storage.tail import ROLLBACK, Commit
from kvcompat.storage.tensors import Rows

T = TypeVar("T")
C = TypeVar("C", bound="TransformersAPI")
_OWN_CACHE_ATTRIBUTES = ("conv_states", "ssm_states", "recurrent_states", "conv_cache", "seqlen_offset")


class NoSuchState(CacheError, AttributeError):
    """A model has asked for a state that only a cache class of its own has."""


class derived(Generic[T]):
    """A property that a subclass may overwrite with `self.name = value`, as it could on releases that lack it."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        return self if instance is None else self.compute(instance)  # type: ignore[return-value]


def _for_native_layers(name: str, takes_states: bool) -> Callable[..., Any]:
    """A method that only transformers' own layers serve: those of linear attention and of sparse attention."""

    def method(self: "TransformersAPI", *args: Any, **kwargs: Any) -> Any:
        state = self._state
        index = args[takes_states] if len(args) > takes_states else kwargs.get("layer_idx")
        native = [each for each, layer in enumerate(state.layers) if not isinstance(layer, Layer)]
        if not hasattr(upstream.Cache, name):
            raise CacheError(f"no model of transformers {release.INSTALLED} has layers that {name}() applies to")
        if not native or (index is not None and index not in native):
            raise CacheError(
                f"{name}() needs a layer that holds more than keys and values; make the cache with config=model.config"
            )
        state.touched_native = True
        if takes_states:
            state.fit_batch(args[0] if args else next(iter(kwargs.values())))
        elif not torch.compiler.is_compiling() and state.context is None and state.rows == 1:
            state.fit_batch(callers.batch_of_module())
        return getattr(upstream.Cache, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"transformers' `{name}`, for a linear-attention or sparse-attention layer."
    return method


class TransformersAPI(namesakes.Cache):
    """The base of `Cache`, which has its two parts."""

    kv_state: CacheState
    """The layers and the record of tokens. This is not a public interface."""
    kv_policy: Policy = Policy()
    """The settings and the behaviour. This is not a public interface."""
    layer_class_to_replicate: Callable[[], object] | None = None
    cache_processor = None

    def __new__(cls: type[C], *args: object, **kwargs: object) -> C:
        """All state starts here, because subclasses written for 4.36 never call `__init__`."""
        self = object.__new__(cls)
        if isinstance(self, torch.nn.Module):  # 4.44 to 4.49
            torch.nn.Module.__init__(self)
        self.kv_state = new_state(self.kv_policy.new_layer)
        return self

    @property
    def _state(self) -> CacheState:
        """`kv_state`, once gradient checkpointing has noted it."""
        if journal.OPEN:
            journal.touch(self, lambda: self._snapshot(CacheState.snapshot_without_stores))
        return self.kv_state

    def kv_states(self) -> list[CacheState]:
        """`kv_state`, and then that of the cross-attention cache if there is one. This is not a public interface."""
        return [self._state]

    def _own_attributes(self) -> dict[str, object]:
        """Those of a subclass among them."""
        return {name: copy.copy(each) if isinstance(each, list | dict) else each for name, each in vars(self).items()}

    def _snapshot(self, of_state: Callable[[CacheState], Commit]) -> Commit:
        attributes, restores = self._own_attributes(), [of_state(state) for state in self.kv_states()]

        def restore() -> None:
            self.__dict__ = attributes
            self.__dict__ = self._own_attributes()
            for each in restores:
                each()

        return restore

    # Layers.

    @property
    def layers(self) -> list[Layer]:
        """An object for each layer, with `keys` and `values`. Linear-attention layers are transformers' own."""
        return self._state.layers

    @layers.setter
    def layers(self, layers: list[Layer]) -> None:
        self._state.layers = layers
        self._state.record = self._state.record.truncated(0)

    def append_new_layers(self, layer_idx: int) -> None:
        """Add empty layers, up to that one."""
        self._state.extend_to(layer_idx)

    def __len__(self) -> int:
        return 0 if conversion.COPIES_EVERY_CACHE and conversion.intercepts(self) else len(self._state.layers)

    def __bool__(self) -> bool:
        kind = type(self)
        if kind.__len__ is not TransformersAPI.__len__ or kind.get_seq_length is not TransformersAPI.get_seq_length:
            return bool(self.get_seq_length())
        return any([state.rows for state in self.kv_states()])  # noqa: C419 - torch.compile cannot trace a generator

    def __getitem__(self, layer_idx: int) -> tuple[Tensor, ...]:
        if isinstance(layer_idx, slice):
            return tuple(self[index] for index in range(len(self))[layer_idx])
        if not -len(self) <= layer_idx < len(self):
            raise NoSuchLayer(
                f"the cache has {len(self)} layers, so there is no layer {layer_idx}. If a model raised this, it takes "
                f"only tuples on transformers {release.INSTALLED}: pass `cache.to_legacy_cache() or None`, and read "
                "its output with DynamicCache.from_legacy_cache()"
            )
        layer = self.layers[layer_idx]
        return cast(
            tuple[Tensor, ...], (layer.noted_store() if isinstance(layer, Layer) else NativeLayer(layer)).shown()
        )

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return (self[index] for index in range(len(self)))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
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
    def key_cache(self) -> MutableSequence[Tensor]:
        """Each layer's keys, as a list to read, assign and append to."""
        return TensorList(self._state, "keys")

    @key_cache.setter
    def key_cache(self, tensors: Sequence[Tensor]) -> None:
        TensorList(self._state, "keys").replace(tensors)

    @property
    def value_cache(self) -> MutableSequence[Tensor]:
        """Each layer's values, as a list to read, assign and append to."""
        return TensorList(self._state, "values")

    @value_cache.setter
    def value_cache(self, tensors: Sequence[Tensor]) -> None:
        TensorList(self._state, "values").replace(tensors)

    @property
    def seen_tokens(self) -> int:
        """The tokens seen, or the count that a subclass keeps here."""
        state = self._state
        return state.seen if state.counted is None else state.counted

    @seen_tokens.setter
    def seen_tokens(self, count: int) -> None:
        self._state.counted = count

    _seen_tokens = seen_tokens

    def to_legacy_cache(self) -> tuple[tuple[Tensor, ...], ...]:
        """A tuple of (keys, values) for each layer."""
        return tuple(self[index] for index in range(len(self.key_cache)))

    # Lengths.

    def get_seq_length(self, layer_idx: int | None = 0, cache_position: Tensor | None = None) -> int:
        """The tokens seen, padding included, whatever was evicted."""
        layer = self._state.attending(layer_idx)
        return 0 if layer is None else layer.seen

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """The column of the next token."""
        return self.get_seq_length(layer_idx)

    @conversion.resuming
    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        """The most tokens that the cache, or that layer, holds; None if there is no limit."""
        layers = self._state.layers
        if layer_idx is None or layer_idx >= len(layers):
            return self.kv_policy.max_length
        limit: int | None = (
            getattr(layers[layer_idx], "get_max_length", None) or layers[layer_idx].get_max_cache_shape
        )()
        return self.kv_policy.max_length if limit is None else None if limit == -1 else limit

    def get_max_cache_shape(self, layer_idx: int | None = None) -> int | None:
        """Another release's name for `get_max_length`."""
        return self.get_max_length() if layer_idx is None else self.get_max_length(layer_idx)

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        """How many of the tokens seen will still be held beside `new_seq_length` more."""
        limit, seen = self.get_max_cache_shape(), self.get_seq_length(layer_idx)
        return seen if limit is None or seen + new_seq_length <= limit else limit - new_seq_length

    def get_mask_sizes(
        self, query: int | Tensor | None = None, layer_idx: int = 0, **named: int | Tensor
    ) -> tuple[int, int]:
        """How many keys the next update of that layer returns, and the column of the first."""
        query = next(iter(named.values())) if query is None else query  # `cache_position` or `query_length`
        layer, tokens = self._state.attending(layer_idx), query_length(query)
        if isinstance(layer, NativeLayer) and layer.attends:
            sizes: tuple[int, int] = layer.layer.get_mask_sizes(query)
            return sizes
        if layer is None or isinstance(layer, NativeLayer) or not layer.rows:  # a subclass may keep tokens elsewhere
            held = self.get_usable_length(tokens, layer_idx) if self.get_seq_length(layer_idx) else 0
            return held + tokens, self.get_seq_length(layer_idx) - held
        slots, first = layer.tail.mask_sizes(tokens)
        return slots, first + self.get_seq_length(layer_idx) - layer.seen  # a subclass may count what it evicted

    # Rollback and rows.

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. A rollback that cannot be exact is refused."""
        self._state.truncate(whole_number(length, "length", 0))

    def crop(self, amount: int | None = None, **named: int) -> None:
        """Keep the first `amount` tokens or, if it is negative, drop that many from the end."""
        given = next(iter(named.values())) if amount is None and len(named) == 1 else amount
        self.truncate(crop_length(given, self.get_seq_length()))

    def _select(self, choose: Callable[[int], Rows]) -> None:
        states = [state for state in self.kv_states() if state.rows]
        if states:
            rows = choose(states[0].rows)
            self._check_rows(len(rows.picks))
            for state in states:
                state.select(rows)

    def _check_rows(self, rows: int) -> None:
        self.kv_policy.check_size(rows, 0)

    def batch_select_indices(self, indices: Tensor | Sequence[int] | slice) -> None:
        """Keep these rows, in this order. Rows that repeat share one copy of a long text."""
        self._select(lambda rows: chosen_rows(indices, rows))

    def reorder_cache(self, beam_idx: Tensor | Sequence[int]) -> None:
        """Let each beam continue the one that `beam_idx` names."""
        self._select(lambda rows: chosen_rows(beam_idx, rows))

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeat each row `repeats` times."""
        repeats = whole_number(repeats, "repeats", 1)
        self._select(lambda rows: Rows.repeated(rows, repeats))

    # What kind of layers there are.

    @derived
    def is_sliding(self) -> list[bool]:
        """For each layer, whether it keeps only a sliding window."""
        return [
            layer.store.tail.window is not None if isinstance(layer, Layer) else getattr(layer, "is_sliding", False)
            for layer in self.layers
        ]

    @derived
    def is_dummy(self) -> list[bool]:
        """For each layer, whether it holds nothing."""
        return [isinstance(layer, upstream.DummyLayer) for layer in self.layers]

    @derived
    def is_linear(self) -> list[bool]:
        """For each layer, whether it holds only a recurrent state."""
        linear, attending = upstream.LinearLayer, upstream.AttentionLayer
        return [isinstance(layer, linear) and not isinstance(layer, attending) for layer in self.layers]

    @derived
    def is_compileable(self) -> bool:
        """Whether a step compiles to one graph, whatever the length."""
        return {getattr(layer, "is_compileable", False) for layer in self.layers} == {True}

    @derived
    def is_croppable(self) -> bool:
        """Whether drafted tokens can be taken back."""
        return self.kv_policy.takes_drafts and False not in [
            getattr(each, "is_croppable", True) for each in self.layers
        ]

    @derived
    def is_initialized(self) -> bool:
        """Whether every attention layer has tensors."""
        attending = (layer for layer in self.layers if isinstance(layer, Layer) or NativeLayer(layer).attends)
        return {layer.is_initialized for layer in attending} == {True}

    @derived
    def num_hidden_layers(self) -> int:
        """The number of layers."""
        return len(self.layers)

    @derived
    def batch_size(self) -> int:
        """The rows that it has room for or holds; -1 if it is empty."""
        return self.max_batch_size or self._state.rows or -1

    @derived
    def max_batch_size(self) -> int | None:
        """The most rows; None if there is no limit."""
        return None

    @derived
    def max_cache_len(self) -> int | None:
        """The most tokens; None if there is no limit."""
        return self.get_max_length()

    @derived
    def offloading(self) -> bool:
        """Whether layers rest in host memory."""
        return self.kv_policy.offloading

    @derived
    def only_non_sliding(self) -> bool:
        """Whether sliding layers stay on their device when the others are offloaded."""
        return self.kv_policy.offloading and self.kv_policy.only_non_sliding

    def early_initialization(
        self,
        batch_size: int,
        num_heads: int | Sequence[int],
        head_dim: int | Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> None:
        """Allocate a static cache now, not at its first update."""
        for index, layer in enumerate(self._state.layers):
            if getattr(layer, "supports_early_init", True) and getattr(layer, "is_compileable", False):
                heads, width = (each if isinstance(each, int) else each[index] for each in (num_heads, head_dim))
                like = torch.empty(batch_size, heads, 0, width, dtype=dtype, device=device)
                if not layer.is_initialized:
                    layer.lazy_initialization(*[like] * upstream.initialization_tensors(layer))

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        """Move a layer to host memory until its next update."""
        if isinstance(layer := self.layers[layer_idx], Layer) and not (only_non_sliding and layer.is_sliding):
            layer.offload()

    def prefetch(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        """Nothing has to be done: an offloaded layer comes back with its next update."""

    # Layers that hold more than keys and values.

    def activate_past_recording(self, **kwargs: int) -> None:
        """Have recurrent layers keep their past states, so that `crop` can return to them."""
        self._state.past_recording = kwargs
        for layer in self._state.layers:
            if not isinstance(layer, Layer) and hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording(**kwargs)

    def is_recording_past(self, layer_idx: int) -> bool:
        """Whether that layer keeps its past states."""
        return layer_idx < len(self.layers) and getattr(self.layers[layer_idx], "record_past", False)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """How many past states that layer, or any layer, keeps."""
        chosen = range(len(self.layers)) if layer_idx is None else [layer_idx]
        recording = (self.layers[index] for index in chosen if self.is_recording_past(index))
        least = ROLLBACK if self.kv_state.past_recording == {} else 0  # with none, no draft could be taken back
        return max((max(getattr(layer, "recurrent_states_to_keep", 0), least) for layer in recording), default=0)

    has_previous_state = _for_native_layers("has_previous_state", False)
    get_conv_state = _for_native_layers("get_conv_state", False)
    get_recurrent_state = _for_native_layers("get_recurrent_state", False)
    get_compression_tail = _for_native_layers("get_compression_tail", False)
    increase_count = _for_native_layers("increase_count", False)
    update_conv_state = _for_native_layers("update_conv_state", True)
    update_recurrent_state = _for_native_layers("update_recurrent_state", True)
    update_compressed_states = _for_native_layers("update_compressed_states", True)
    update_indexer = _for_native_layers("update_indexer", True)
