"""`EncoderDecoderCache`: a cache for the decoder's own tokens, and one for the encoder's output."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from kvcompat.adapters import upstream
from kvcompat.adapters.surface import derived
from kvcompat.attention.step import Step
from kvcompat.caches.base import Cache
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, Rows


class EncoderDecoderCache(Cache, upstream.EncoderDecoderCache):  # type: ignore[misc]
    """Lengths, `layers` and rollback are those of the self-attention cache. Items are tuples of four."""

    _parts: tuple[Cache, Cache] = None, None  # type: ignore[assignment]

    def __init__(self, *caches: Any, **named: Any) -> None:
        names = ("self_attention_cache", "cross_attention_cache", "self_cache", "cross_cache")
        caches = (*caches, *(named.pop(name) for name in names if name in named))
        if len(caches) == 1 and isinstance(caches[0], Iterable) and not isinstance(caches[0], upstream.Cache):
            layers = [tuple(layer) for layer in caches[0]]
            halves = [3 if len(layer) == 6 else 2 for layer in layers]
            own = [layer[:half] for layer, half in zip(layers, halves, strict=True)]
            cross = [layer[half:] for layer, half in zip(layers, halves, strict=True) if layer[half:]]
            caches = DynamicCache(own), DynamicCache(cross)
        if named or len(caches) != 2 or not all(isinstance(each, Cache) for each in caches) or caches[0] is caches[1]:
            raise CacheError(
                "EncoderDecoderCache takes two different kvcompat caches, one for self-attention and one for "
                "cross-attention; convert a cache of transformers' with kvcompat.DynamicCache(cache)"
            )
        self._join(*caches)

    def _join(self, own: Cache, cross: Cache) -> None:
        if cross._marks_prompt:
            raise CacheError("the cross-attention cache cannot evict tokens; use DynamicCache or QuantizedCache for it")
        self._parts = own, cross
        own.__dict__["_partner"], cross._is_cross = cross, True
        self.is_updated = {index: bool(cross.get_seq_length(index)) for index in range(len(cross))}

    @property
    def self_attention_cache(self) -> Cache:
        return self._parts[0]

    @self_attention_cache.setter
    def self_attention_cache(self, cache: Cache) -> None:
        self._replace_parts(cache, self._parts[1])

    @property
    def cross_attention_cache(self) -> Cache:
        return self._parts[1]

    @cross_attention_cache.setter
    def cross_attention_cache(self, cache: Cache) -> None:
        self._replace_parts(self._parts[0], cache)

    def _replace_parts(self, own: Any, cross: Any) -> None:
        if own is None or cross is None:  # a subclass assigns them one after the other
            self._parts = own, cross
        else:
            EncoderDecoderCache.__init__(self, own, cross)

    def __setattr__(self, name: str, value: Any) -> None:
        """Where a cache is a module, 4.44 to 4.49, the usual assignment would pass the properties by."""
        object.__setattr__(self, name, value)
        if name == "_step" and self._parts[0]._marks_prompt:
            self._parts[0]._step = value

    # A compressed self-attention cache is driven by the attached model. The others work on their own.

    def _wants_seam(self, step: Step) -> bool:
        return self._parts[0]._marks_prompt

    def _begin(self, step: Step) -> None:
        if step.needs_seam:
            self._parts[0]._begin(step)

    def _end(self, step: Step) -> None:
        if step.needs_seam:
            self._parts[0]._end(step)

    @property
    def is_updated(self) -> dict[int, bool]:
        """Which layers hold the encoder's output. The cross cache owns this, so its `reset()` forgets it too."""
        cross = self.cross_attention_cache
        cross.layers  # noqa: B018 - reading this makes gradient checkpointing note the state
        return cross._updated

    @is_updated.setter
    def is_updated(self, flags: dict[int, bool]) -> None:
        self.cross_attention_cache._updated = flags

    @property
    def layers(self) -> list[Any]:
        return self.self_attention_cache.layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self.self_attention_cache.layers = layers

    is_croppable = derived(lambda self: self.self_attention_cache.is_croppable)
    is_compileable = derived(lambda self: self.self_attention_cache.is_compileable)
    max_batch_size = derived(lambda self: self.self_attention_cache.max_batch_size)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Pair:
        return self.self_attention_cache.update(key_states, value_states, layer_idx, *args, **kwargs)

    def __getitem__(self, layer_idx: Any) -> Any:
        own = super().__getitem__(layer_idx)
        if isinstance(layer_idx, slice) or not len(self.cross_attention_cache):
            return own
        return own + self.cross_attention_cache[layer_idx]

    def __bool__(self) -> bool:
        return any(self._parts)

    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        return self.self_attention_cache.get_max_cache_shape(layer_idx)

    def get_mask_sizes(self, query: Any = None, layer_idx: int = 0, **named: Any) -> tuple[int, int]:
        return self.self_attention_cache.get_mask_sizes(query, layer_idx, **named)

    def check_dynamic_cache(self, method: str) -> None:
        """transformers allows some methods on growing caches only. Here each cache answers for itself."""

    def _assign(self, index: int, side: int, tensor: Any) -> None:
        self.self_attention_cache._assign(index, side, tensor)

    def _drop_unused_layers(self) -> None:
        self.self_attention_cache._drop_unused_layers()

    def reset(self) -> None:
        for part in self._parts:
            part.reset()
        self._forget()
        self._join(*self._parts)

    def truncate(self, length: int) -> None:
        self.self_attention_cache.truncate(length)

    def _abort(self, seen: int) -> None:
        if seen:
            self.self_attention_cache._abort(seen)
        else:
            self.reset()

    def _select(self, rows: Rows) -> None:
        parts = [part for part in self._parts if part._rows]
        for part in parts:
            part._check(None, len(rows.picks), 0)
        for part in parts:
            part._select(rows)

    @property
    def _rows(self) -> int:
        return self.self_attention_cache._rows or self.cross_attention_cache._rows

    def detach(self) -> "EncoderDecoderCache":
        for part in self._parts:
            part.detach()
        return self

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.self_attention_cache!r}, {self.cross_attention_cache!r})"

    def __copy__(self) -> "EncoderDecoderCache":
        return type(self)(*map(copy.copy, self._parts))

    def snapshot(self) -> Any:
        return [part.snapshot() for part in self._parts]

    def restore(self, snapshot: Any) -> None:
        for part, contents in zip(self._parts, snapshot, strict=True):
            part.restore(contents)

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None, num_hidden_layers: Any = None) -> "EncoderDecoderCache":
        return cls(() if past_key_values is None else tuple(past_key_values))
