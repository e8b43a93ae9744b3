"""`Cache`: the base of every cache here, and of users' own."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from kvcompat.adapters import callers, plan, upstream
from kvcompat.adapters.foreign import Foreign, store_of
from kvcompat.adapters.layer import Layer, check_rollback, shorten, whole_number
from kvcompat.adapters.subclasses import options_of
from kvcompat.attention.seam import Lossless
from kvcompat.caches import contents, files, pytrees
from kvcompat.caches.state import Layered
from kvcompat.errors import CacheError
from kvcompat.storage import journal
from kvcompat.storage.base import Pair, Rows, State, Store, check_pair, check_rows
from kvcompat.storage.growing import Growing

C = TypeVar("C", bound="Cache")
Options = dict[str, Any]


class Cache(Layered):
    """A cache that keeps every token. Subclass it and override `update`, in the style of any release."""

    _partner: "Cache | None" = None
    """The cross-attention cache that must have the same rows as this one."""
    _is_cross = False

    def __init__(
        self,
        layers: list[Any] | None = None,
        layer_class_to_replicate: Any = None,
        offloading: bool = False,
        offload_only_non_sliding: bool = True,
    ) -> None:
        if layers is not None:
            self._plan = tuple(
                plan.Planned(foreign=None if isinstance(each, Layer) else copy.deepcopy(each)) for each in layers
            )
            self.layers = layers
        if layer_class_to_replicate is not None:
            self.layer_class_to_replicate = layer_class_to_replicate
        if offloading:
            self.offloading, self.only_non_sliding = True, offload_only_non_sliding

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("kvcompat.caches"):
            contents.KINDS[cls.__name__] = cls
            pytrees.register(cls)

    def update(
        self,
        key_states: Tensor,
        value_states: Tensor,
        layer_idx: int,
        cache_kwargs: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Pair:
        """Add a layer's new keys and values, and return those that its queries attend to."""
        layers = self.layers
        if type(layer_idx) is not int or not 0 <= layer_idx < len(layers):
            layer_idx = self._checked_index(layer_idx)
        layer = layers[layer_idx] if layer_idx < len(layers) else self._new_layer(plan.Planned())
        if not isinstance(layer, Layer):
            self._fit_batch(key_states)
            pair = Foreign(layer).update(key_states, value_states, *filter(None, [cache_kwargs]), *args, **kwargs)
        elif torch.compiler.is_compiling():
            pair = self._update(
                layer.store, key_states, value_states, layer_idx, options_of(cache_kwargs, kwargs), None
            )
        else:
            frame = callers.model_frame()
            self._admit(layer.store, key_states, value_states, layer_idx, frame)
            pair = self._update(
                layer.store, key_states, value_states, layer_idx, options_of(cache_kwargs, kwargs), frame
            )
            if self.offloading and not (self.only_non_sliding and layer.is_sliding):
                layer.store.offload()
        if layer_idx >= len(layers):
            self.append_new_layers(layer_idx)
            layers[layer_idx] = layer
        if self._counted is not None and layer_idx == 0 and not self._counts_itself():
            self._counted += key_states.shape[2]
        return pair

    def _counts_itself(self) -> bool:
        """Whether a subclass has already added this step to `_seen_tokens`, before it called our `update`."""
        return self._customised and self._counted == Layered.get_seq_length(self)

    def _admit(self, store: Store, keys: Tensor, values: Tensor, layer_idx: int, frame: FrameType | None) -> None:
        """The checks that concern the whole cache."""
        if self._trouble:
            raise CacheError(self._trouble)
        if torch.is_grad_enabled():
            journal.refuse_recomputation(self._born)
        check_pair(keys, values)
        if store.rows != keys.shape[0] and self._rows not in (0, keys.shape[0]):
            self._grow(store, keys, values)
        if frame is None:
            return
        if self._loaded_layers:
            self._check(callers.calling_config(frame), 0, 0)
        if self._step is None:
            self._seen_unattached()
        if not self._customised and self._passes.finds_gap(layer_idx, store.seen, keys.shape[2]):
            self._roll_back_to(store, layer_idx)

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        """Old attention asks this before it updates, and would fail on a gap with an error of its own."""
        store = self._attending(layer_idx) if layer_idx and not self._customised and callers.model_frame() else None
        if layer_idx and store is not None and self._passes.is_gap(layer_idx, store.seen, new_seq_length):
            self._roll_back_to(store, layer_idx)
        return super().get_usable_length(new_seq_length, layer_idx)

    def _roll_back_to(self, store: Store, layer_idx: int) -> NoReturn:
        self._abort(store.seen)
        raise CacheError(
            self._trouble
            or f"an earlier forward pass stopped before layer {layer_idx}, or was that of a smaller model. The "
            f"cache has been rolled back to the {store.seen} tokens that every layer holds; feed the rest again"
        )

    def _grow(self, store: Store, keys: Tensor, values: Tensor) -> None:
        """A one-row cache serves any batch: all its layers take the new rows together."""
        check_rows(self._rows, len(keys))
        store.check(keys, values)
        self._fit_batch(keys)
        if self._partner is not None:
            self._partner._fit_batch(keys)

    def _update(
        self, store: Any, keys: Tensor, values: Tensor, index: int, options: Options, frame: FrameType | None
    ) -> Pair:
        width = self._cut_width(store, keys, options)
        step, first = self._step, store.first(store.seen)
        store.append(keys, values)
        if store.body is not None and step is not None and step.seam and not (width or self.offloading):
            pair: Pair = Lossless(store, first).deferred(keys, values, store.seen - first)
            return pair
        return store.read(max(store.seen - width, 0) if width else first)  # type: ignore[no-any-return]

    def _cut_width(self, store: Store, keys: Tensor, options: Options) -> int:
        """Up to 4.52, Gemma 2 and its kin name a layer's window here, and cut its mask to this many columns."""
        window, tokens = options.get("sliding_window"), keys.shape[2]
        if not window or upstream.ASKS_MASK_SIZES:
            return 0
        if tokens > 1 and store.seen and store.seen + tokens > window:
            raise CacheError(
                "on this release this model builds a wrong mask for several tokens that follow others past its "
                "sliding window; feed them one at a time, or upgrade to transformers 4.53"
            )
        return int(max(tokens, window))

    def _step_start(self, layer_idx: int) -> int:
        """The column of the tokens that a subclass is being given, asked before its first layer has counted them."""
        self._passes.finds_gap(layer_idx, self.get_seq_length(layer_idx), 0)
        return self._passes.start

    def _check(self, config: Any, rows: int, tokens: int) -> None:
        if config is None or not self._loaded_layers:
            return
        store, layers = self._attending(0), plan.layer_count(config)
        heads = store.heads[0] if isinstance(store, Growing) and store.rows else None
        if (layers and not 0 <= layers - self._loaded_layers <= plan.idle_layers(config)) or (
            rows and heads and heads not in plan.stored_heads(config, heads)
        ):
            raise CacheError(
                f"the loaded cache has the shape of another model: {self._loaded_layers} layers"
                f"{f' of {heads} key-value heads' if heads else ''}; use the model that filled it"
            )
        self._loaded_layers = 0

    def _abort(self, seen: int) -> None:
        stores = self._stores()
        recurrent = seen and any(isinstance(store, Foreign) and store.rows for store in stores)
        if recurrent and self._passes.start < seen and all(store.seen <= seen for store in stores):
            return  # nothing was written
        if recurrent or any(store.obstacle(seen) for store in stores if 0 < seen < store.seen):
            self._trouble = "a forward pass was interrupted, and this cache cannot take it back; call reset()"
        else:
            self._shorten(seen)

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. A rollback that cannot be exact is refused."""
        length = whole_number(length, "length", 0)
        removed = max(self.get_seq_length() - length, 0)
        for store in self._stores() if length else ():
            if not isinstance(store, Foreign):
                check_rollback(store, length)
            elif removed and (obstacle := store.obstacle(length)):
                raise CacheError(f"cannot roll back to {length} tokens: {obstacle}")
        for store in self._stores() if length else ():
            if isinstance(store, Foreign):
                store.remove(removed)
        self._shorten(length)

    def _shorten(self, length: int) -> None:
        if not length:
            Layered.reset(self)
            return
        if self._counted is not None and length < self.get_seq_length():
            self._counted = length
        for layer in self.layers:
            if isinstance(layer, Layer):
                shorten(layer.store, length)
        self._history.truncate(length)

    def _select(self, rows: Rows) -> None:
        if self._history.length and len(self._history.codes()) == self._rows:
            self._history.select(rows)
        for store in self._stores():
            store.select(rows)

    @contextmanager
    def temporary(self: C) -> Iterator[C]:
        """Whatever happens to the cache inside the block is undone at its end."""
        before = self.snapshot()
        try:
            yield self
        finally:
            self.restore(before)

    def detach(self: C) -> C:
        """Cut what is cached from the autograd graph, for truncated backpropagation."""
        for store in self._stores():
            store.detach()
        return self

    @property
    def nbytes(self) -> int:
        """The memory that the layers hold: keys and values, with their scales, indices and spare capacity."""
        return sum(store.nbytes for store in self._stores())

    def __repr__(self) -> str:
        settings = "".join(f"{name}={value!r}, " for name, value in self._shown_settings().items())
        contents = f"layers={len(self)}, rows={self._rows}, tokens={self.get_seq_length()}, nbytes={self.nbytes:,}"
        return f"{type(self).__name__}({settings}{contents})"

    def _shown_settings(self) -> State:
        return {name: value for name, value in self._settings().items() if isinstance(value, int | float | str)}

    def _settings(self) -> State:
        """What `_configure` needs to make an empty cache of this kind."""
        return {"offloading": True, "only_non_sliding": self.only_non_sliding} if self.offloading else {}

    def _configure(self, settings: State) -> None:
        Cache.__init__(self, None, None, settings.get("offloading", False), settings.get("only_non_sliding", True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache for `kvcompat.load`. The file is replaced whole or not at all."""
        files.save(self, path)

    @classmethod
    def from_legacy_cache(
        cls: type[C], past_key_values: Iterable[Any] | None = None, num_hidden_layers: Any = None
    ) -> C:
        cache = cls()
        cache._fill(() if past_key_values is None else past_key_values)
        return cache

    def _fill(self, layers: Iterable[Any]) -> None:
        for index, layer in enumerate(layers):
            if not isinstance(layer, tuple | list | Tensor) or len(layer) not in (2, 3):
                raise CacheError("each layer must be (keys, values); for four tensors a layer, use EncoderDecoderCache")
            if isinstance(layer[0], Tensor) and layer[0].ndim > 1:
                self.update(layer[0], layer[1], index)

    def batch_split(self: C, full_batch_size: int, split_size: int, num_hidden_layers: Any = None) -> list[C]:
        starts = range(0, full_batch_size, whole_number(split_size, "split_size", 1))
        splits = [copy.copy(self) for _ in starts]
        for start, split in zip(starts, splits, strict=True):
            split.batch_select_indices(slice(start, start + split_size))
        return splits

    @classmethod
    def from_batch_splits(cls: type[C], splits: list[Any], num_hidden_layers: Any = None) -> C:
        if any(
            isinstance(store, Growing) and store.first(store.seen)
            for store in map(store_of, getattr(splits[0], "layers", ()))
        ):
            raise CacheError(
                "caches whose sliding layers have dropped tokens cannot be joined; make them without config"
            )
        layers = zip(*(split.to_legacy_cache() for split in splits), strict=True)
        return cls.from_legacy_cache([[torch.cat(side) for side in zip(*layer, strict=True)] for layer in layers])


contents.KINDS["Cache"] = Cache
pytrees.register(Cache)
