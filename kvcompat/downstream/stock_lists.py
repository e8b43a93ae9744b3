"""Lets `key_cache` and `value_cache` write to the layers of a cache from transformers."""

from typing import Any

from torch import Tensor

from kvcompat.adapters import upstream
from kvcompat.adapters.lists import TensorList
from kvcompat.errors import CacheError


def tensor_list(cache: Any, side: int) -> TensorList:
    return TensorList(_Writer(cache), ("keys", "values")[side])


def seen_tokens(cache: Any) -> int:
    """The old counter ran on, whatever was cut from the lists by hand."""
    return int(cache.get_seq_length() + vars(cache).get("_tokens_cut", 0))


def set_seen_tokens(cache: Any, count: int) -> None:
    cache._tokens_cut = count - int(cache.get_seq_length())


class _Writer:
    """What `TensorList` needs of a cache."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.layers = cache, cache.layers

    def assign(self, index: int, name: str, tensor: Any) -> None:
        seen = seen_tokens(self.cache)
        self.layers.extend(upstream.DynamicLayer() for _ in range(len(self.layers), index + 1))
        layer = self.layers[index]
        if hasattr(layer, "sliding_window") and isinstance(layer, upstream.DynamicLayer):
            _follow_length(layer, name, tensor)
        setattr(layer, name, tensor)
        layer.is_initialized = isinstance(layer.keys, Tensor)
        if layer.is_initialized:
            layer.dtype, layer.device = layer.keys.dtype, layer.keys.device
        elif name == "keys" and tensor is not None:  # the list API's mark for a skipped layer
            layer.keys = None
        set_seen_tokens(self.cache, seen)

    def drop_unused_layers(self) -> None:
        """An unused layer of transformers holds nothing and does no harm."""


def _tokens(tensor: Any) -> int:
    return tensor.shape[-2] if isinstance(tensor, Tensor) and tensor.ndim > 1 else 0


def _follow_length(layer: Any, name: str, tensor: Any) -> None:
    """A sliding layer counts its tokens apart from those that it holds."""
    if _tokens(tensor) == _tokens(getattr(layer, name)):
        return
    if _tokens(tensor) and layer.cumulative_length > _tokens(layer.keys):
        raise CacheError(
            f"a sliding layer has dropped tokens, so its {name} cannot be given another length; "
            "pass the model a DynamicCache() made without a config, which keeps them all"
        )
    if name == "keys":
        layer.cumulative_length = _tokens(tensor)
