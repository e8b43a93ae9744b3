"""Turn the name of a cache into a factory for `verify`."""

import inspect
import pkgutil
from collections.abc import Callable

import kvcompat
from kvcompat.adapters.upstream import Model, StockCache
from kvcompat.errors import CacheError
from kvcompat.verification.sizes import capacity_for


def _ours(model: Model) -> dict[str, Callable[[], StockCache]]:
    """Those that evict or quantise are small, so that short texts make them do it."""

    def static() -> StockCache:
        return kvcompat.StaticCache(config=model.config, max_batch_size=4, max_cache_len=capacity_for(model.config))

    def attached(make: Callable[[], StockCache]) -> StockCache:
        kvcompat.attach(model)
        return make()

    return {
        "Cache": kvcompat.Cache,
        "DynamicCache": lambda: kvcompat.DynamicCache(config=model.config),
        "DynamicCacheWithRepeat": lambda: kvcompat.DynamicCacheWithRepeat(config=model.config),
        "EncoderDecoderCache": lambda: kvcompat.EncoderDecoderCache(kvcompat.DynamicCache(), kvcompat.DynamicCache()),
        "OffloadedCache": lambda: kvcompat.OffloadedCache(model.config),
        **dict.fromkeys(("StaticCache", "HybridCache", "SlidingWindowCache"), static),
        "OffloadedStaticCache": lambda: kvcompat.OffloadedStaticCache(model.config, 4, capacity_for(model.config)),
        "RollingCache": lambda: attached(lambda: kvcompat.RollingCache(window=10, sinks=2)),
        "SinkCache": lambda: attached(lambda: kvcompat.SinkCache(10, 2)),
        "QuantizedCache": lambda: kvcompat.QuantizedCache(8, 4, 4, config=model.config),
        "CompressedCache": lambda: kvcompat.CompressedCache(model, keep=0.5),
    }


def factory_for(name: str, model: Model) -> Callable[..., StockCache]:
    """`name` is one of our classes, or the import path of a class or function: `package.module:Name`."""
    ours = _ours(model)
    if (short := name.removeprefix("kvcompat.")) in ours:
        return ours[short]
    if "." not in name and ":" not in name:
        raise CacheError(f"unknown cache {name!r}; use one of {', '.join(ours)}, or a path like my_module:MyCache")
    try:
        target = pkgutil.resolve_name(name)
        parameters = inspect.signature(target).parameters
    except Exception as error:  # importing runs the user's module
        raise CacheError(
            f"cannot import a cache class or function from {name!r}: {type(error).__name__}: {error}"
        ) from error

    def make(rows: int) -> StockCache:
        offered = {"config": model.config, "model": model}
        if "Static" in name or "max_cache_len" in parameters:
            offered |= {
                "max_batch_size": rows,
                "max_cache_len": capacity_for(model.config),
                "device": model.device,
                "dtype": model.dtype,
            }
        everything = "Static" in name and "max_cache_len" not in parameters
        try:
            return target(
                **{key: value for key, value in offered.items() if key in parameters or (everything and key != "model")}
            )
        except Exception as error:
            raise CacheError(f"cannot make a cache with {name}: {error}; name a function that makes one") from error

    return make
