"""Caches of constant size for endless streams: `RollingCache` and `SinkCache`."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters import callers, plan, release, upstream
from kvcompat.adapters.layer import whole_number
from kvcompat.attention import rotary
from kvcompat.attention.history import Digest
from kvcompat.attention.step import Step
from kvcompat.attention.window import Chunk, Window
from kvcompat.caches.base import Options
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, State, Store
from kvcompat.storage.ring import Ring


class RollingCache(DynamicCache):
    """Holds `window` slots: the first `sinks` tokens, and the latest. Positions stay those of the text."""

    _history_kind = Digest
    _lossless = False
    _names = ("window", "sinks")
    is_croppable = False

    def __init__(self, window: int, sinks: int = 0) -> None:
        release.require(type(self).__name__)
        self._configure(dict(zip(self._names, (window, sinks), strict=True)))

    def _configure(self, settings: State) -> None:
        window, sinks = self._names
        self.window, self.sinks = whole_number(settings[window], window, 1), whole_number(settings[sinks], sinks, 0)
        if self.sinks >= self.window:
            raise CacheError(f"{sinks} is {self.sinks}, which leaves no room for new tokens; make {window} larger")

    def _settings(self) -> State:
        return dict(zip(self._names, (self.window, self.sinks), strict=True))

    def _forget(self) -> None:
        super()._forget()
        self._padded = False
        """Whether a model that is not attached has put padding in."""

    def _new_store(self, window: int | None) -> Store:
        return Ring(self.window, self.sinks, window)

    def get_max_length(self, layer_idx: int | None = None) -> int | None:
        return self.window

    def get_mask_sizes(self, query: Any = None, layer_idx: int = 0, **named: Any) -> tuple[int, int]:
        slots, first = super().get_mask_sizes(query, layer_idx, **named)
        if self._step is None or not self._step.needs_seam:
            return slots, first
        return self._step.tokens.shape[1], self.get_seq_length()  # the seam makes its own mask

    def _wants_seam(self, step: Step) -> bool:
        return step.entry.attachment.has_seam

    def _begin(self, step: Step) -> None:
        super()._begin(step)
        if not step.needs_seam:
            return
        config, tokens = step.entry.config, step.tokens
        if plan.has_chunked_attention(config) or self._foreign_attention():
            raise CacheError(f"{type(self).__name__} cannot follow this model's kind of attention; use DynamicCache")
        if not self.layers:
            self._follow(plan.plan(config))
        first = self._attending(0)
        counts = first.counts if isinstance(first, Ring) and first.counts else [0]
        counts = counts * len(tokens) if len(counts) == 1 else counts
        if len(counts) == len(tokens):  # or else `update` refuses the batch
            step.memo["chunk"] = Chunk(counts, step.padding_mask(tokens.shape[1]), tokens.shape[1], self.window)

    def _update(
        self, store: Any, keys: Tensor, values: Tensor, index: int, options: Options, frame: FrameType | None
    ) -> Pair:
        step = self._step
        if step is not None and step.needs_seam:
            window = Window(store, keys, values, step.memo["chunk"], step.memo.get("rotations", {}).get(index))
            pair: Pair = window.deferred(keys, values, min(store.seen, self.window))
            return pair
        if frame is not None:
            self._check_own_mask(store, keys.shape[2], options, frame)
        return store.update(keys, values)  # type: ignore[no-any-return]

    def _check_own_mask(self, store: Ring, tokens: int, options: Options, frame: FrameType) -> None:
        """A model that is not attached takes the slots for consecutive columns. Refuse where that shows."""
        if not store.seen:
            padding = callers.left_padding(frame)
            self._padded = padding is not None and bool(padding.any())
        if store.seen + tokens <= self.window and min(store.counts, default=0) == store.seen:
            return
        config = callers.calling_config(frame)
        local = config is not None and plan.has_local_attention(config)
        shifted = self.sinks or not upstream.ASKS_MASK_SIZES
        causes = {
            "a chunk that does not fit in the window": tokens > self.window - self.sinks,
            "several tokens at once past the window": tokens > 1 and not upstream.ASKS_MASK_SIZES,
            "padding": (self._padded and shifted) or min(store.counts, default=0) != store.seen,
            "a model with its own sliding window": local and shifted,
            "a model with position biases": callers.has_position_bias(frame),
        }
        if cause := next((cause for cause, applies in causes.items() if applies), None):
            raise CacheError(f"for {cause}, RollingCache has to make the mask itself; call kvcompat.attach(model)")


class SinkCache(RollingCache):
    """StreamingLLM: positions count inside the window, so the text may run far past the model's last position."""

    _names = ("window_length", "num_sink_tokens")

    def __init__(self, window_length: int, num_sink_tokens: int = 4) -> None:
        super().__init__(window_length, num_sink_tokens)

    @property
    def window_length(self) -> int:
        return self.window

    @property
    def num_sink_tokens(self) -> int:
        return self.sinks

    def _wants_seam(self, step: Step) -> bool:
        return True

    def _begin(self, step: Step) -> None:
        step.memo["rotations"] = rotary.rotations(step, self.window, DynamicCache())
        step.entry.attachment.require_seam("SinkCache")
        super()._begin(step)
        if "chunk" in step.memo:
            step.inputs["position_ids"] = step.memo["chunk"].positions.to(step.tokens.device)

    def _update(
        self, store: Any, keys: Tensor, values: Tensor, index: int, options: Options, frame: FrameType | None
    ) -> Pair:
        if self._step is None or torch.compiler.is_compiling():
            raise CacheError(
                "SinkCache sets the model's positions, so it needs kvcompat.attach(model), and no compiling"
            )
        return super()._update(store, keys, values, index, options, frame)
