"""`StaticCache`: one allocation, for every batch up to a maximum, eager or compiled."""

from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from kvcompat.adapters import attention, callers, constructors, models, namesakes, plan, release, upstream
from kvcompat.adapters.arguments import query_length, whole_number
from kvcompat.adapters.layer import Layer, StaticLayer, StaticSlidingWindowLayer
from kvcompat.adapters.native import NativeLayer
from kvcompat.adapters.upstream import Config, Inputs
from kvcompat.caches.base import Cache
from kvcompat.caches.policy import Policy
from kvcompat.caches.state import CacheState
from kvcompat.caches.transformers_api import derived
from kvcompat.errors import CacheError
from kvcompat.storage.fixed import FixedTail, check_capacity
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tensors import Pair


@dataclass(frozen=True, kw_only=True)
class StaticPolicy(Policy):
    """An eager step attends to the live tokens, and a compiled one to the whole allocation."""

    max_batch_size: int | None = None
    max_cache_len: int
    config: Config = field(default=None, compare=False)
    """The model's, if it is known, for its implementation of attention."""

    lossless = False

    def __post_init__(self) -> None:
        rows = None if self.max_batch_size is None else whole_number(self.max_batch_size, "max_batch_size", 1)
        vars(self).update(max_batch_size=rows, max_cache_len=whole_number(self.max_cache_len, "max_cache_len", 1))

    def new_layer(self, window: int | None) -> Layer:
        tail = FixedTail(self.max_batch_size, self.max_cache_len, window)
        return (StaticLayer if tail.window is None else StaticSlidingWindowLayer)(LayerStore(tail, window))

    def stacked(self, rows: int, length: int) -> Policy:
        return replace(self, max_batch_size=self.max_batch_size and (rows or 1), max_cache_len=length or 1)

    @property
    def max_length(self) -> int:
        return self.max_cache_len

    @property
    def compile_error(self) -> str | None:
        if self.offloading:
            return "an offloaded cache moves its layers in every step"
        if self.config is not None and attention.is_flash(models.implementation(self.config)):
            return "flash attention takes no mask for a static cache's empty slots"
        return None

    def check_size(self, rows: int, tokens: int) -> None:
        check_capacity(self.max_batch_size, self.max_cache_len, rows, tokens)

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        tail: FixedTail = store.tail  # type: ignore[assignment]
        widths, context, caller, tokens = state.widths, state.context, state.caller, keys.shape[2]
        if torch.compiler.is_compiling():
            if error := self.compile_error:
                raise CacheError(f"this step cannot be compiled: {error}")
            if state.is_cross:
                return tail.fill_compiled(keys, values)
            return tail.append_compiled(keys, values, *widths.compiled(index, tail, tokens, options))
        if "cache_position" in options and not index:
            _seek(state, options["cache_position"], tokens)
        if context is not None and not (widths.constant or context.backend_error):
            cuts_mask = not upstream.ASKS_MASK_SIZES and tail.window is None and "sliding_window" not in options
            if widths.promised.pop(index, False) is None or cuts_mask:
                return tail.append(keys, values)
        if state.is_cross or (context is None and caller is None):
            return tail.append(keys, values)
        if context is not None and context.backend_error:  # the model applies a mask that we never see
            caller = callers.calling_model()
        columns: int | None
        if context is not None and not context.backend_error:
            mask = context.inputs.get("attention_mask")
            columns, alibi = mask.shape[3] if isinstance(mask, Tensor) and mask.ndim == 4 else tail.seen + tokens, 0
        else:
            columns, alibi = (None, 0) if caller is None else (caller.mask_columns, caller.alibi_columns)
        return tail.append(keys, values, widths.eager(index, tail, tokens, options, columns, alibi))


def _seek(state: CacheState, positions: object, tokens: int) -> None:
    """Up to 5.3 a static cache writes where `cache_position` says, which is how callers roll it back."""
    if isinstance(positions, Tensor) and positions.shape == (tokens,) and tokens:
        start, seen = int(positions[0]), state.seen
        if start > seen:
            raise CacheError(f"cache_position starts at {start}, but the cache holds {seen} tokens; leave no gap")
        if start < seen:
            state.truncate(start)


class StaticCache(Cache, namesakes.StaticCache):
    """Allocates once, for the largest batch and length, and serves every smaller one from the same memory.

    It also takes the arguments of transformers' class of any release. As there, one number after `config` is the
    length, and two are the batch size and the length.

    Args:
        config: the model's config.
        max_batch_size: the most rows, beams included. Without it, the cache allocates for the largest batch so far.
        max_cache_len: the most tokens; by default the model's `max_position_embeddings`.
        offloading: keep all but the current layer in host memory. Such a cache cannot be compiled.
        offload_only_non_sliding: with `offloading`, leave sliding layers on their device.

    Example:
        cache = kvcompat.StaticCache(config=model.config, max_batch_size=8, max_cache_len=256)
        model.generate(**batch, past_key_values=cache)
    """

    policy_class = StaticPolicy
    kv_policy: StaticPolicy
    _always_offloads = False

    @constructors.also_takes(constructors.static_arguments)
    def __init__(
        self,
        config: Config,
        max_batch_size: int | None = None,
        max_cache_len: int | None = None,
        offloading: bool = False,
        offload_only_non_sliding: bool = True,
    ) -> None:
        release.require("StaticCache")
        text_config = plan.text_config(config)
        length = getattr(text_config, "max_position_embeddings", None) if max_cache_len is None else max_cache_len
        policy = StaticPolicy(
            max_batch_size=max_batch_size,
            max_cache_len=cast(int, length),
            offloading=bool(offloading or self._always_offloads),
            only_non_sliding=offload_only_non_sliding,
            config=text_config if hasattr(text_config, "_attn_implementation") else None,
        )
        self.kv_configure(policy, self.planned_layers(config, policy.max_cache_len))

    def planned_layers(self, config: Config, length: int) -> list[plan.Planned]:
        """The layers to allocate. This is not a public interface."""
        return plan.static_plan(config, length)

    @derived
    def max_batch_size(self) -> int | None:
        """The most rows; None if the cache allocates for the largest batch so far."""
        return self.kv_policy.max_batch_size

    def _next_step_is_compiled(self) -> bool | None:
        """None unless a step is running or `generate` is preparing one."""
        state = self.kv_state
        if state.context is not None or state.next_step_is_compiled is not None:
            return state.context is None and state.next_step_is_compiled
        model = callers.model_preparing_a_step()
        return None if model is None else callers.runs_compiled(model)

    @derived
    def is_compileable(self) -> bool:
        """Whether a step compiles to one graph. For such a cache `generate` builds the mask, which many models misread,
        so this is false while it prepares an eager step."""
        others = (each for each in self.layers if not isinstance(each, StaticLayer))
        if self.kv_policy.compile_error or False in [getattr(each, "is_compileable", True) for each in others]:
            return False
        # Only for such a cache does a model always mask the empty slots, which transformers' own layers return.
        # A model that attends by itself builds its mask as it does when it is not attached.
        context, natives = self.kv_state.context, self.kv_state.natives
        needs_mask = context is not None and bool(context.backend_error or any(each.attends for each in natives()))
        return torch.compiler.is_compiling() or needs_mask or self._next_step_is_compiled() is not False

    def get_max_cache_shape(self, layer_idx: int | None = None) -> int | None:
        """Another release's name for `get_max_length`."""
        # Before 4.53 `generate` asks this for the mask of its next step, which it cannot build if that overflows.
        in_a_pass = self.kv_state.context is not None or torch.compiler.is_compiling()
        if not in_a_pass and getattr(mask := callers.first_step_of_generate()[1], "ndim", 0) == 2:
            self.kv_policy.check_size(*mask.shape)
        return super().get_max_cache_shape(layer_idx)

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        """The tokens seen: a static cache never makes room for new ones."""
        return self.get_seq_length(layer_idx)

    def get_mask_sizes(
        self, query: int | Tensor | None = None, layer_idx: int = 0, **named: int | Tensor
    ) -> tuple[int, int]:
        """How many keys the next update of that layer returns, and the column of the first."""
        query = next(iter(named.values())) if query is None else query
        state, tokens = self._state, query_length(query)
        layer = state.attending(layer_idx)
        if layer is None or isinstance(layer, NativeLayer):
            state.widths.promised = {}
            return super().get_mask_sizes(query, layer_idx)
        # transformers' own attention layers always return their whole allocation, and share masks with ours.
        if torch.compiler.is_compiling() or any(native.attends for native in state.natives()):
            state.widths.promised = {}
            return self.kv_policy.max_cache_len, 0
        if state.context is not None and state.context.captured is not None:
            return layer.tail.mask_sizes(tokens)
        _seek(state, query, tokens)
        alibi = callers.alibi_columns() if state.context is None or state.context.backend_error else 0
        compiled = bool(self._next_step_is_compiled()) and not self.kv_policy.compile_error
        return state.widths.promise(cast(FixedTail, layer.tail), len(state.layers), tokens, compiled, alibi)


class HybridCache(StaticCache, namesakes.HybridCache):
    """Another name for `StaticCache`, whose layers follow the config."""


class SlidingWindowCache(StaticCache, namesakes.SlidingWindowCache):
    """Another name for `StaticCache`, whose layers follow the config."""


class OffloadedStaticCache(StaticCache, namesakes.OffloadedStaticCache):
    """A `StaticCache` that keeps all but the current layer in host memory. It takes the same arguments."""

    _always_offloads = True
