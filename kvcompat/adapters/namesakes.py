"""The bases that make each kvcompat class an instance of transformers' class of the same name.

A type checker sees them as empty, so that it knows every member of a kvcompat cache and can report a misspelt one.
"""

from typing import TYPE_CHECKING

from kvcompat.adapters import upstream

if TYPE_CHECKING:

    class Cache: ...

    class DynamicCache: ...

    class EncoderDecoderCache: ...

    class HybridCache: ...

    class OffloadedCache: ...

    class OffloadedStaticCache: ...

    class QuantizedCache: ...

    class SinkCache: ...

    class SlidingWindowCache: ...

    class StaticCache: ...

    class DynamicLayer: ...

    class StaticLayer: ...

    class StaticSlidingWindowLayer: ...

else:
    for _name in ("Cache", "DynamicCache", "EncoderDecoderCache", "OffloadedCache", "QuantizedCache", "SinkCache"):
        globals()[_name] = upstream.stock_class(_name)
    for _name in ("StaticCache", "HybridCache", "SlidingWindowCache", "OffloadedStaticCache"):
        globals()[_name] = upstream.stock_class(_name)
    for _name in ("DynamicLayer", "StaticLayer", "StaticSlidingWindowLayer"):
        globals()[_name] = upstream.stock_class(_name)

    if not upstream.ASKS_MASK_SIZES:
        # Up to 4.52 Gemma 2 and its kin size their masks by the cache only if it is a HybridCache, `generate` crops
        # only a DynamicCache, and Mistral leaves the window out of its mask for a SlidingWindowCache.
        StaticCache = type("StaticCache", (StaticCache, HybridCache, DynamicCache), {"__module__": __name__})
        HybridCache, SlidingWindowCache = (type(name, (), {}) for name in ("HybridCache", "SlidingWindowCache"))
