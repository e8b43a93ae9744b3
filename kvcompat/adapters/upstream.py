"""transformers' own cache classes, and the facts about the installed release that the other adapters act on."""

import inspect
from typing import Any

from transformers import cache_utils

from kvcompat.adapters.release import within


def _class(name: str) -> Any:
    """The class of that name, or an empty base where the release has none."""
    return getattr(cache_utils, name, None) or type(name, (), {})


Cache: Any = cache_utils.Cache
DynamicCache: Any = cache_utils.DynamicCache
EncoderDecoderCache: Any = _class("EncoderDecoderCache")
StaticCache: Any = _class("StaticCache")
DynamicLayer: Any = _class("DynamicLayer")
AttentionLayer: Any = _class("CacheLayerMixin")
LinearLayer: Any = _class("LinearAttentionCacheLayerMixin")
DummyLayer: Any = _class("DummyLayer")

ASKS_MASK_SIZES = hasattr(Cache, "get_mask_sizes")
"""From 4.53 models ask the cache how wide a mask to build. Before, they cut a wide mask to the keys they get."""
BUILDS_LAYERS = "config" in inspect.signature(DynamicCache.__init__).parameters
"""From 4.56 `DynamicCache(config=)` knows the layer types, and every model copes with a sliding layer."""
ZERO_CROP_EMPTIES = within(before="5.14")
"""From 5.14 `generate` calls `crop(0)` to remove no tokens."""
KEYWORD = "cache" if within("5.24") else "past_key_values"
"""The name under which the release passes a cache."""

# Up to 4.52 Gemma 2 and its kin size their masks by the cache only if it is a HybridCache.
HybridCache: Any = type("HybridCache", (), {}) if ASKS_MASK_SIZES else _class("HybridCache")
