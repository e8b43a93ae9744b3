"""`EncoderDecoderCache`: a cache for the decoder's own tokens, and one for the encoder's output."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

from torch import Tensor

from kvcompat.adapters import namesakes, upstream
from kvcompat.caches import contents
from kvcompat.caches.base import Cache
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.loading import cache_from
from kvcompat.caches.policy import Policy
from kvcompat.caches.state import CacheState
from kvcompat.caches.transformers_api import derived
from kvcompat.errors import CacheError
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tensors import Pair


class EncoderDecoderCache(Cache, namesakes.EncoderDecoderCache):
    """Two caches, for Whisper, T5 and the like. Lengths, `layers` and rollback are those of the first.

    Args:
        self_attention_cache: the cache of the decoder's own tokens. Alone, this may also be four tensors a layer.
        cross_attention_cache: the cache of the encoder's output.
        self_cache: another name for the first.
        cross_cache: another name for the second.

    Example:
        cache = kvcompat.EncoderDecoderCache(kvcompat.DynamicCache(), kvcompat.DynamicCache())
        model.generate(**inputs, past_key_values=cache)
    """

    _parts: tuple[Cache, Cache] = None, None  # type: ignore[assignment]

    def __init__(
        self,
        self_attention_cache: Cache | Iterable[Sequence[Tensor]] | None = None,
        cross_attention_cache: Cache | None = None,
        *,
        self_cache: Cache | None = None,
        cross_cache: Cache | None = None,
    ) -> None:
        own = self_cache if self_attention_cache is None else self_attention_cache
        cross = cross_cache if cross_attention_cache is None else cross_attention_cache
        if cross is None and isinstance(own, Iterable) and not isinstance(own, upstream.Cache):
            layers = [tuple(layer) for layer in own]
            halves = [(layer, 3 if len(layer) == 6 else 2) for layer in layers]
            own = DynamicCache([layer[:half] for layer, half in halves])
            cross = DynamicCache([layer[half:] for layer, half in halves if layer[half:]])
        if not isinstance(own, Cache) or not isinstance(cross, Cache) or own is cross:
            raise CacheError(
                "EncoderDecoderCache takes two different kvcompat caches, one for self-attention and one for "
                "cross-attention; convert a cache of transformers' with kvcompat.DynamicCache(cache)"
            )
        if cross.kv_policy.acts_on_prompt:
            raise CacheError("the cross-attention cache cannot evict tokens; use DynamicCache or QuantizedCache for it")
        self._parts = own, cross
        own.kv_state.cross, cross.kv_state.is_cross = cross.kv_state, True
        self.is_updated = {index: bool(cross.get_seq_length(index)) for index in range(len(cross))}

    def __setattr__(self, name: str, value: object) -> None:
        """Where a cache is a module, 4.44 to 4.49, the usual assignment would pass the properties by."""
        object.__setattr__(self, name, value)

    @property
    def self_attention_cache(self) -> Cache:
        """The cache of the decoder's own tokens."""
        return self._parts[0]

    @self_attention_cache.setter
    def self_attention_cache(self, cache: Cache) -> None:
        self._replace_parts(cache, self._parts[1])

    @property
    def cross_attention_cache(self) -> Cache:
        """The cache of the encoder's output."""
        return self._parts[1]

    @cross_attention_cache.setter
    def cross_attention_cache(self, cache: Cache) -> None:
        self._replace_parts(self._parts[0], cache)

    def _replace_parts(self, own: Cache, cross: Cache) -> None:
        if own is None or cross is None:  # a subclass assigns them one after the other
            self._parts = own, cross
        else:
            EncoderDecoderCache.__init__(self, own, cross)

    @property
    def kv_state(self) -> CacheState:
        """That of the self-attention cache."""
        return self._parts[0].kv_state

    @kv_state.setter
    def kv_state(self, state: CacheState) -> None:
        """It has none of its own."""

    @property
    def kv_policy(self) -> Policy:  # type: ignore[override]
        """That of the self-attention cache."""
        return Cache.kv_policy if self._parts[0] is None else self._parts[0].kv_policy

    @property
    def _state(self) -> CacheState:
        return self._parts[0]._state

    def kv_states(self) -> list[CacheState]:
        """Those of the two caches."""
        return [part._state for part in self._parts]

    @property
    def is_updated(self) -> dict[int, bool]:
        """Which layers hold the encoder's output. The cross cache owns this, so its `reset()` forgets it too."""
        return self._parts[1]._state.is_updated

    @is_updated.setter
    def is_updated(self, flags: dict[int, bool]) -> None:
        self._parts[1]._state.is_updated = flags

    @derived
    def is_compileable(self) -> bool:
        """Whether the self-attention cache is."""
        return self._parts[0].is_compileable

    @derived
    def max_batch_size(self) -> int | None:
        """That of the self-attention cache."""
        return self._parts[0].max_batch_size

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: object, **kwargs: object) -> Pair:
        """Update the self-attention cache."""
        return self._parts[0].update(key_states, value_states, layer_idx, *args, **kwargs)  # type: ignore[arg-type]

    def __getitem__(self, layer_idx: int) -> tuple[Tensor, ...]:
        own = super().__getitem__(layer_idx)
        return own if isinstance(layer_idx, slice) or not len(self._parts[1]) else own + self._parts[1][layer_idx]

    def get_mask_sizes(
        self, query: int | Tensor | None = None, layer_idx: int = 0, **named: int | Tensor
    ) -> tuple[int, int]:
        """Those of the self-attention cache."""
        return self._parts[0].get_mask_sizes(query, layer_idx, **named)

    def check_dynamic_cache(self, method: str) -> None:
        """transformers allows some methods on growing caches only. Here each cache answers for itself."""

    def _check_rows(self, rows: int) -> None:
        for part in self._parts:
            part._check_rows(rows)

    def reset(self) -> None:
        """Become as new, and forget the encoder's output."""
        for part in self._parts:
            part.reset()
        EncoderDecoderCache.__init__(self, *self._parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._parts[0]!r}, {self._parts[1]!r})"

    def _copied(self, copy_store: Callable[[LayerStore], LayerStore]) -> "EncoderDecoderCache":
        twin = object.__new__(type(self))
        twin.__dict__ = self._own_attributes()
        EncoderDecoderCache.__init__(twin, *(part._copied(copy_store) for part in self._parts))
        return twin

    def _description(self, for_export: bool) -> contents.Tree:
        own, cross = (part._description(for_export) for part in self._parts)
        return {"class": "EncoderDecoderCache", "self": own, "cross": cross}

    @classmethod
    def _from_description(cls, tree: contents.Tree) -> "EncoderDecoderCache":
        return cls(cache_from(tree["self"]), cache_from(tree["cross"]))

    @classmethod
    def from_legacy_cache(
        cls, past_key_values: Iterable[Sequence[Tensor]] | None = None, num_hidden_layers: int | None = None
    ) -> "EncoderDecoderCache":
        """A cache of the self-attention keys and values, and then the cross-attention ones, of each layer."""
        return cls(cast(Iterable[Sequence[Tensor]], () if past_key_values is None else tuple(past_key_values)))
