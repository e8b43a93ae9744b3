"""`QuantizedCache`: every token, in a few bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcompat.adapters import constructors, namesakes, plan, release, widths
from kvcompat.adapters.arguments import whole_number
from kvcompat.adapters.layer import DynamicLayer, Layer
from kvcompat.adapters.upstream import Config, Inputs
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.policy import Policy
from kvcompat.caches.state import CacheState
from kvcompat.errors import CacheError
from kvcompat.storage.codec import BITS, Codec, Packed, QuantConfig
from kvcompat.storage.growing import GrowingTail
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tensors import Pair

Bits = int | tuple[int, int]
"""The bits of keys and values, or those of each."""


def checked_bits(bits: object, name: str) -> Bits:
    pair = tuple(bits) if isinstance(bits, list | tuple) else (bits, bits)
    if len(pair) != 2 or any(type(each) is not int or each not in BITS for each in pair):
        raise CacheError(f"{name} must be 8, 4, 3 or 2, or a pair of those for keys and values, not {bits!r}")
    return pair if isinstance(bits, list | tuple) else pair[0]


def quant_config(bits: Bits, group_size: int, sinks: int = 0) -> QuantConfig:
    return QuantConfig(*((bits, bits) if isinstance(bits, int) else bits), group_size, sinks)


@dataclass(frozen=True, kw_only=True)
class QuantizedPolicy(Policy):
    """Groups are counted from the end of the first step, so that left padding does not move them."""

    nbits: Bits
    q_group_size: int
    residual_length: int

    lossless = False

    def __post_init__(self) -> None:
        vars(self).update(
            nbits=checked_bits(self.nbits, "nbits"),
            q_group_size=whole_number(self.q_group_size, "q_group_size", 1),
            residual_length=whole_number(self.residual_length, "residual_length", 0),
        )

    def new_layer(self, window: int | None) -> Layer:
        """A sliding layer keeps its quantised past, so that any rollback works."""
        return DynamicLayer(LayerStore(GrowingTail(widths.applied_window(window), forgets=False), window, False))

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        is_first, pair = not store.tail.seen, super().update(state, store, keys, values, index, options)
        if is_first:
            store.group_offset = (keys.shape[2] - self.residual_length) % self.q_group_size
            padding = None if state.is_cross else _left_padding(state)
            store.left_padding = None if padding is None or len(padding) != len(keys) else padding
        # A prompt does not wait for the end of its step, when every layer would hold it in full.
        if state.context is None or keys.shape[2] > 1:
            self.flush_residual(store)
        return pair

    def finish(self, state: CacheState, context: ForwardContext) -> None:
        for layer in state.layers:
            if isinstance(layer, Layer):
                self.flush_residual(layer.store)

    def flush_residual(self, store: LayerStore) -> None:
        """Quantise the whole groups that have left the residual."""
        start, stop = store.tail.offset, store.tail.seen - self.residual_length
        stop -= (stop - store.group_offset) % self.q_group_size
        if stop <= start:
            return

        def encode(keys: Tensor, values: Tensor, kept: Tensor) -> Codec:
            rows, heads, count, _ = keys.shape
            if store.left_padding is not None:  # padding takes the key of the row's first token, to stay out of scales
                first = (store.left_padding.to(keys.device) - start).clamp(0, count - 1)
                source = torch.arange(count, device=keys.device).maximum(first[:, None])
                keys = keys.take_along_dim(source[:, None, :, None], 2)
            config = quant_config(self.nbits, self.q_group_size)
            return Packed.of(keys.flatten(0, 2), values.flatten(0, 2), [count] * (rows * heads), config)

        store.plan_seal(stop, encode)()


def _left_padding(state: CacheState) -> Tensor | None:
    if (context := state.context) is None:
        return state.caller and state.caller.left_padding
    mask = context.inputs.get(f"{context.signature.prefix}attention_mask")
    return torch.tensor(context.batch.starts) if isinstance(mask, Tensor) and mask.ndim == 2 else None


class QuantizedCache(DynamicCache, namesakes.QuantizedCache):
    """Keeps every token: the latest as they are, and the others in a few bits, in KIVI's layout.

    It also takes the arguments of transformers' class of any release, such as `("hqq", config, nbits=4)`.

    Args:
        nbits: 8, 4, 3 or 2, or a pair of those for keys and values.
        q_group_size: how many tokens share the scale of a key's channel, and how many channels that of a value.
        residual_length: at least this many of the latest tokens stay as they are.
        config: the model's config.

    Example:
        model.generate(**prompt, past_key_values=kvcompat.QuantizedCache(4, config=model.config))
    """

    policy_class = QuantizedPolicy
    kv_policy: QuantizedPolicy

    @constructors.also_takes(constructors.quantized_arguments)
    def __init__(
        self, nbits: Bits = 4, q_group_size: int = 32, residual_length: int = 128, config: Config | None = None
    ) -> None:
        release.require("QuantizedCache")
        policy = QuantizedPolicy(nbits=nbits, q_group_size=q_group_size, residual_length=residual_length)
        self.kv_configure(policy, () if config is None else plan.plan(config))

    @property
    def nbits(self) -> Bits:
        """The bits of keys and values, or those of each."""
        return self.kv_policy.nbits

    @property
    def q_group_size(self) -> int:
        """How many numbers share a scale."""
        return self.kv_policy.q_group_size

    @property
    def residual_length(self) -> int:
        """How many of the latest tokens stay as they are, at least."""
        return self.kv_policy.residual_length
