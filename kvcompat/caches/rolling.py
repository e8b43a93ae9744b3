"""Caches of constant size for endless streams: `RollingCache` and `SinkCache`."""

from dataclasses import dataclass, field
from typing import ClassVar, cast

from torch import Tensor

from kvcompat.adapters import namesakes, plan, release, upstream
from kvcompat.adapters.arguments import whole_number
from kvcompat.adapters.callers import Caller
from kvcompat.adapters.layer import DynamicLayer, Layer
from kvcompat.adapters.upstream import Inputs
from kvcompat.caches import rotary
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.policy import Policy
from kvcompat.caches.rotary import Rotation
from kvcompat.caches.state import CacheState, Step
from kvcompat.caches.window import Chunk, WindowView
from kvcompat.errors import CacheError
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.rolling import RollingTail
from kvcompat.storage.tensors import Pair


@dataclass
class WindowStep:
    """A forward pass in which the attention backend makes the mask."""

    chunk: Chunk
    rotations: dict[int, Rotation | None] = field(default_factory=dict)

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        ring, rotation = cast(RollingTail, store.tail), self.rotations.get(index)
        return WindowView(ring, store.sliding_window, keys, values, self.chunk, rotation).stand_ins(keys, values)

    def finish(self, state: CacheState, context: ForwardContext) -> None:
        """The ring has already dropped what left the window."""


@dataclass(frozen=True, kw_only=True)
class RollingPolicy(Policy):
    """Positions stay those of the text."""

    window: int
    sinks: int

    lossless = False
    runs_compiled = False
    names: ClassVar[tuple[str, str, str]] = ("RollingCache", "window", "sinks")

    def __post_init__(self) -> None:
        _, window, sinks = self.names
        vars(self).update(window=whole_number(self.window, window, 1), sinks=whole_number(self.sinks, sinks, 0))
        if self.sinks >= self.window:
            raise CacheError(f"{sinks} is {self.sinks}, which leaves no room for new tokens; make {window} larger")

    def new_layer(self, window: int | None) -> Layer:
        return DynamicLayer(LayerStore(RollingTail(self.window, self.sinks), window, False))

    @property
    def max_length(self) -> int:
        return self.window

    @property
    def record_limit(self) -> int:
        return self.window

    @property
    def takes_drafts(self) -> bool:
        return False

    def begin(self, state: CacheState, context: ForwardContext) -> Step:
        return self if context.backend_error else self._window_step(state, context)

    def _window_step(self, state: CacheState, context: ForwardContext) -> WindowStep:
        context.require_backend(self.names[0])
        if plan.has_chunked_attention(context.model.config) or any(native.attends for native in state.natives()):
            raise CacheError(f"{self.names[0]} cannot follow this model's kind of attention; use DynamicCache")
        if not state.layers:
            state.follow(plan.plan(context.model.config))
        first, (rows, tokens) = state.first_store(), context.tokens.shape[:2]
        counts = [*(first.tail.counts if first else ())] or [0]
        real = context.batch.padding_mask()[:, -tokens:] if context.batch.is_padded else None
        return WindowStep(Chunk(counts * rows if len(counts) == 1 else counts, real, tokens, self.window))

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        context, caller = state.context, state.caller
        if context is not None and not state.is_cross:
            padding = Tensor(context.batch.starts if context.batch.non_pad_mask is None else [1])
            caller = Caller(context.model.config, None, padding, plan.has_position_bias(context.model.config), 0)
        if caller is not None:
            self._check_own_mask(state, store, keys.shape[2], caller)
        return store.tail.append(keys, values)

    def _check_own_mask(self, state: CacheState, store: LayerStore, tokens: int, caller: Caller) -> None:
        """A model that makes its own mask takes the slots for consecutive columns. Refuse where that shows."""
        seen, skips_padding = store.seen, min(store.tail.counts, default=0) != store.seen
        if not seen:
            state.may_be_padded = caller.left_padding is None or bool(caller.left_padding.any())
        if seen + tokens <= self.window and not skips_padding:
            return
        shifted = self.sinks or not upstream.ASKS_MASK_SIZES
        causes = {
            "a chunk that does not fit in the window": tokens > self.window - self.sinks,
            "several tokens at once past the window": tokens > 1 and not upstream.ASKS_MASK_SIZES,
            "padding": (state.may_be_padded and shifted) or skips_padding,
            "a model with its own sliding window": shifted and plan.has_local_attention(caller.config),
            "a model with position biases": caller.has_position_bias,
        }
        if cause := next((cause for cause, applies in causes.items() if applies), None):
            fix = state.context and f"which {state.context.backend_error}"
            raise CacheError(
                f"for {cause}, RollingCache has to make the mask itself"
                + (f", {fix}" if fix else "; call kvcompat.attach(model)")
            )


@dataclass(frozen=True, kw_only=True)
class SinkPolicy(RollingPolicy):
    """Positions count inside the window."""

    names = ("SinkCache", "window_length", "num_sink_tokens")
    sets_positions = True

    def begin(self, state: CacheState, context: ForwardContext) -> Step:
        rotations = rotary.rotations(context, self.window)
        step = self._window_step(state, context)
        context.inputs["position_ids"], step.rotations = (
            step.chunk.window_positions.to(context.tokens.device),
            rotations,
        )
        return step

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        raise CacheError("SinkCache sets the model's positions, so it needs kvcompat.attach(model), and no compiling")


class RollingCache(DynamicCache):
    """Holds the first and the latest tokens in a fixed number of slots. Positions stay those of the text.

    Args:
        window: the slots of each head, the sinks included.
        sinks: how many of the first tokens stay for good.

    Example:
        model.generate(**prompt, past_key_values=kvcompat.RollingCache(window=1024, sinks=4))
    """

    policy_class = RollingPolicy
    kv_policy: RollingPolicy

    def __init__(self, window: int, sinks: int = 0) -> None:
        release.require(type(self).__name__)
        self.kv_configure(self.policy_class(window=window, sinks=sinks))

    @property
    def window(self) -> int:
        """The slots of each head, the sinks included."""
        return self.kv_policy.window

    @property
    def sinks(self) -> int:
        """How many of the first tokens stay for good."""
        return self.kv_policy.sinks

    def get_mask_sizes(
        self, query: int | Tensor | None = None, layer_idx: int = 0, **named: int | Tensor
    ) -> tuple[int, int]:
        """How many keys the next update of that layer returns, and the column of the first."""
        context = self.kv_state.context
        if context is None or not context.needs_backend:
            return super().get_mask_sizes(query, layer_idx, **named)
        return context.tokens.shape[1], context.seen  # the backend makes its own mask


class SinkCache(RollingCache, namesakes.SinkCache):
    """StreamingLLM: a `RollingCache` whose positions count inside the window, so that a text may be of any length.

    It needs an attached model with rotary positions.

    Args:
        window_length: the slots of each head, the sinks included.
        num_sink_tokens: how many of the first tokens stay for good.

    Example:
        kvcompat.attach(model).generate(**prompt, past_key_values=kvcompat.SinkCache(1024, 4))
    """

    policy_class = SinkPolicy

    def __init__(self, window_length: int, num_sink_tokens: int = 4) -> None:
        super().__init__(window_length, num_sink_tokens)

    window_length = RollingCache.window
    num_sink_tokens = RollingCache.sinks
