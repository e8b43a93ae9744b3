"""Caches as old code holds them: one tuple of tensors per layer, each (rows, kv_heads, tokens, head_dim)."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils

from kvcompat.errors import CacheError

Layers = Sequence[Sequence[torch.Tensor]]


def is_tuple_cache(value: object) -> bool:
    return isinstance(value, tuple | list) and all(
        isinstance(layer, tuple | list)
        and len(layer) in (2, 4)
        and all(isinstance(tensor, torch.Tensor) and tensor.ndim == 4 for tensor in layer)
        for layer in value
    )


def fill(cache: Any, layers: Layers | None) -> Any:
    for index, layer in enumerate(layers or ()):
        cache.update(layer[0], layer[1], index)
    return cache


def to_cache(layers: Layers | None, encoder_decoder: bool = False) -> Any:
    own = fill(cache_utils.DynamicCache(), layers)
    if not encoder_decoder:
        return own
    cross = fill(cache_utils.DynamicCache(), [layer[2:] for layer in layers or () if len(layer) > 2])
    return cache_utils.EncoderDecoderCache(own, cross)


def to_tuples(cache: Any) -> tuple[tuple[torch.Tensor, ...], ...] | None:
    """Every token of a cache object; None if it is empty."""
    if hasattr(cache, "cross_attention_cache"):
        own, cross = to_tuples(cache.self_attention_cache), to_tuples(cache.cross_attention_cache)
        return own if own is None or cross is None else tuple(a + b for a, b in zip(own, cross, strict=True))
    seen = int(cache.get_seq_length())
    if seen == 0:
        return None
    if any(keys.shape[-2] < seen for keys in cache.key_cache):
        raise CacheError(
            f"this {type(cache).__name__} has dropped some of its {seen} tokens, which tuples cannot express; "
            "use a DynamicCache() made without a config"
        )
    return tuple((k[:, :, :seen], v[:, :, :seen]) for k, v in zip(cache.key_cache, cache.value_cache, strict=True))


def require_standard_layout(layers: Any, model: Any, rows: int, tokens: int, purpose: str) -> None:
    if not is_tuple_cache(layers) or any((t.shape[0], t.shape[2]) != (rows, tokens) for p in layers for t in p[:2]):
        raise CacheError(
            f"{type(model).__name__} keeps its cache in a layout of its own, so it cannot {purpose}; "
            "pass no cache, or the `past_key_values` that the model returned"
        )


def returned_cache(outputs: Any, name: str = "past_key_values") -> Any:
    """XLNet and Reformer return under names of their own what they take back as `past_key_values`."""
    return next((outputs[each] for each in (name, "mems", "past_buckets_states") if each in outputs), None)


class Carrier(list[Any]):
    """Takes a tuple cache through `generate`, which expects a cache object. Old code never sees one."""

    is_compileable = False
    is_croppable = True
    is_linear = (False,)

    def __init__(self, layers: Any = None) -> None:
        super().__init__(layers or ())
        self.kind = list if isinstance(layers, list) else tuple

    def get_seq_length(self, layer_idx: int = 0) -> int:
        first = self[0][0] if self and self[0] is not None else None
        return first.shape[-2] if isinstance(first, torch.Tensor) and first.ndim > 1 else 0

    def crop(self, length: int) -> None:
        if length:
            self[:] = [(*(tensor[:, :, :length] for tensor in layer[:2]), *layer[2:]) for layer in self]

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Tuples keep every token, so a rollback needs no preparation."""


def carried(past: Any) -> Any:
    return Carrier(past) if type(past) in (tuple, list) else past


def uncarried(past: Any) -> Any:
    return (past.kind(past) or None) if isinstance(past, Carrier) else past
