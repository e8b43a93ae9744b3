"""transformers' own cache classes, and the facts about the installed release that the other adapters act on."""

import inspect
from typing import Any, TypeAlias

from transformers import cache_utils

from kvcompat.adapters.release import within

# Objects of transformers, whose annotations describe one release while this code runs on all of them.
Model: TypeAlias = Any
Config: TypeAlias = Any
Output: TypeAlias = Any
Tokenizer: TypeAlias = Any
StockCache: TypeAlias = Any
StockLayer: TypeAlias = Any
Inputs: TypeAlias = dict[str, Any]
"""The keyword arguments of a model's `forward` or `generate`, or those that it passes on to `update`."""


def stock_class(name: str) -> Any:
    """The class of that name, or an empty one where the release has none."""
    return getattr(cache_utils, name, None) or type(name, (), {})


Cache: Any = cache_utils.Cache
DynamicCache: Any = cache_utils.DynamicCache
EncoderDecoderCache = stock_class("EncoderDecoderCache")
StaticCache = stock_class("StaticCache")
StaticLayer = stock_class("StaticLayer")
DynamicLayer = stock_class("DynamicLayer")
AttentionLayer = stock_class("CacheLayerMixin")
LinearLayer = stock_class("LinearAttentionCacheLayerMixin")
DummyLayer = stock_class("DummyLayer")

ASKS_MASK_SIZES = hasattr(Cache, "get_mask_sizes")
"""From 4.53 models ask the cache how wide a mask to build. Before, they cut a wide mask to the keys they get."""
BUILDS_LAYERS = "config" in inspect.signature(DynamicCache.__init__).parameters
"""From 4.56 `DynamicCache(config=)` knows the layer types, and every model copes with a sliding layer."""
ZERO_CROP_EMPTIES = within(before="5.14")
"""From 5.14 `generate` calls `crop(0)` to remove no tokens."""
KEYWORD = "cache" if within("5.24") else "past_key_values"
"""The name under which the release passes a cache."""


def initialization_tensors(layer: StockLayer) -> int:
    """`lazy_initialization` takes keys alone on 4.x, and values too from 5.0."""
    return len(inspect.signature(layer.lazy_initialization).parameters)
