"""`StaticCache`: one allocation, for every batch up to a maximum, eager or compiled."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters import callers, plan, release, upstream
from kvcompat.adapters.layer import Layer, query_length, whole_number
from kvcompat.adapters.surface import derived
from kvcompat.attention.step import Step
from kvcompat.caches.base import Cache, Options
from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, Rows, State, Store
from kvcompat.storage.fixed import Fixed

_OLD_ORDER = ("max_batch_size", "max_cache_len", "device", "dtype", "layer_device_map")
_NEW_ORDER = ("max_cache_len", "offloading", "offload_only_non_sliding")
# A layer takes these from its first tensors.
_DERIVED = {"device", "dtype", "layer_device_map", "tp_size", "offload_device"}


class StaticCache(Cache, upstream.StaticCache, upstream.HybridCache):  # type: ignore[misc]
    """`StaticCache(config=, max_batch_size=, max_cache_len=)`, or the arguments of any release's class.

    Without `max_batch_size`, it allocates for the largest batch so far.
    """

    def _is_compileable(self) -> bool:
        """For a compileable cache `generate` builds the mask, which many models misread. Eager steps do without."""
        eager = not torch.compiler.is_compiling() and callers.step_in_preparation() == "eager"
        return not eager and all(getattr(each, "is_compileable", True) for each in self.layers)

    is_compileable = derived(_is_compileable)

    def __init__(self, config: Any = None, *args: Any, **named: Any) -> None:
        release.require("StaticCache")
        if config is None:
            raise CacheError("StaticCache needs config=model.config")
        old = "max_cache_len" in named or (len(args) > 1 and not isinstance(args[1], bool))
        given = dict(zip(_OLD_ORDER if old else _NEW_ORDER, args, strict=False)) | named
        if unknown := given.keys() - {*_OLD_ORDER, *_NEW_ORDER, *_DERIVED, "batch_size"}:
            raise CacheError(f"StaticCache has no argument {min(unknown)}; it takes max_batch_size and max_cache_len")
        rows, length = given.get("max_batch_size"), given.get("max_cache_len")
        if length is None:
            length = getattr(plan.text_config(config), "max_position_embeddings", None)
        sizes = {"max_batch_size": given.get("batch_size") if rows is None else rows, "max_cache_len": length}
        offloading = {
            "offloading": given.get("offloading"),
            "only_non_sliding": given.get("offload_only_non_sliding", True),
        }
        self._configure(sizes | offloading)
        self._follow(plan.static_plan(config, self.max_cache_len))

    def _configure(self, settings: State) -> None:
        super()._configure(settings)
        rows = settings["max_batch_size"]
        self.max_batch_size = None if rows is None else whole_number(rows, "max_batch_size", 1)
        self.max_cache_len = whole_number(settings["max_cache_len"], "max_cache_len", 1)
        self._promised: dict[int, int] = {}
        """For each layer, how many columns the mask that was built for its next update has."""
        self._constant = False
        """Whether those are the numbers for a compiled step."""
        self._compiled_within = False
        """Whether a compiled layer has been given a mask that was built in eager code."""

    def _settings(self) -> State:
        return {"max_batch_size": self.max_batch_size, "max_cache_len": self.max_cache_len, **super()._settings()}

    def _new_store(self, window: int | None) -> Store:
        return Fixed(self.max_batch_size, self.max_cache_len, window)

    def _fixed(self) -> dict[int, Fixed]:
        stores = {index: layer.store for index, layer in enumerate(self.layers) if isinstance(layer, Layer)}
        return {index: store for index, store in stores.items() if isinstance(store, Fixed)}

    batch_size = derived(lambda self: self.max_batch_size or self._rows or -1)
    is_croppable = derived(
        lambda self: not any(self.is_sliding) and all(getattr(each, "is_croppable", True) for each in self.layers)
    )

    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        return self.max_cache_len if layer_idx is None else super().get_max_length(layer_idx)

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        return self.get_seq_length(layer_idx)

    def get_mask_sizes(self, query: Any = None, layer_idx: int = 0, **named: Any) -> tuple[int, int]:
        """The live length for an eager step, and a constant one for a compiled step."""
        query = next(iter(named.values())) if query is None else query
        store = self._attending(layer_idx)
        if not isinstance(store, Fixed) or self._foreign_attention():
            return self._full_sizes(query, layer_idx)
        if torch.compiler.is_compiling():
            self._promised = {}
            return self.max_cache_len, 0
        tokens = query_length(query)
        self._seek(query, tokens)
        self._constant = constant = self._compiled_within or callers.step_in_preparation() == "compiled"

        alibi = callers.alibi_columns()

        def slots(each: Fixed) -> int:
            if not constant:
                return max(each.span(tokens)[0], alibi)
            return each.limit if each.window is None else each.window - 1 + tokens

        self._promised = {index: slots(each) for index, each in self._fixed().items()}
        return slots(store), store.span(tokens)[1]

    def _full_sizes(self, query: Any, layer_idx: int) -> tuple[int, int]:
        """transformers' own attention layers always return their whole allocation, and share masks with ours."""
        self._promised = {}
        ours = isinstance(self._attending(layer_idx), Fixed)
        return (self.max_cache_len, 0) if ours else super().get_mask_sizes(query, layer_idx)

    def _seek(self, positions: Any, tokens: int) -> None:
        """Up to 5.3 a static cache writes where `cache_position` says, which is how callers roll it back."""
        if isinstance(positions, Tensor) and positions.shape == (tokens,) and tokens:
            start, seen = int(positions[0]), self.get_seq_length()
            if start > seen:
                raise CacheError(f"cache_position starts at {start}, but the cache holds {seen} tokens; leave no gap")
            if start < seen:
                promised = self._promised
                self.truncate(start)
                self._promised = promised

    def _admit(self, store: Store, keys: Tensor, values: Tensor, layer_idx: int, frame: FrameType | None) -> None:
        if isinstance(keys, Tensor) and keys.ndim == 4:
            self._check(None, len(keys), 0)
        super()._admit(store, keys, values, layer_idx, frame)

    def _update(
        self, store: Any, keys: Tensor, values: Tensor, index: int, options: Options, frame: FrameType | None
    ) -> Pair:
        positions, tokens = options.get("cache_position"), keys.shape[2]
        slots = self._promised.pop(index, None)
        if torch.compiler.is_compiling():
            if self._is_cross:
                return store.fill_compiled(keys, values)  # type: ignore[no-any-return]
            if slots is not None and not self._constant:
                self._compiled_within = True
            start = positions[0] if positions is not None and positions.shape[0] == tokens else None
            if options.get("sliding_window") and not upstream.ASKS_MASK_SIZES and store.window:
                slots = max(tokens, store.window)
            return store.update_compiled(keys, values, slots, start)  # type: ignore[no-any-return]
        if positions is not None and store is self._attending(0):
            self._seek(positions, tokens)
        stop, span = store.seen + tokens, None
        if slots is not None and frame is not None:
            span = slots, store.span(tokens)[1]
        elif width := self._cut_width(store, keys, options):
            span = min(width, stop), max(stop - width, 0)
        elif frame is not None and not self._is_cross:  # a mask that we were not asked about starts at column 0
            if (alibi := callers.alibi_columns()) or not upstream.ASKS_MASK_SIZES:
                span = max(stop, alibi), 0
            elif (columns := callers.mask_columns(frame)) not in (0, store.span(tokens)[0]):
                span = stop if columns == stop else self.max_cache_len, 0
        return store.update(keys, values, span)  # type: ignore[no-any-return]

    def _check(self, config: Any, rows: int, tokens: int) -> None:
        if isinstance(store := self._attending(0), Fixed):
            store.check_batch(rows)
            store.check_length(tokens)
        if config is not None:
            super()._check(config, rows, tokens)

    def _begin(self, step: Step) -> None:
        self._check(step.entry.config, 0, 0)

    def _select(self, rows: Rows) -> None:
        self._check(None, len(rows.picks), 0)
        super()._select(rows)


class OffloadedStaticCache(StaticCache):
    """Keeps all but the current layer in host memory."""

    def __init__(self, config: Any = None, *args: Any, **named: Any) -> None:
        super().__init__(config, *args, **{**named, "offloading": True})


HybridCache = SlidingWindowCache = StaticCache
