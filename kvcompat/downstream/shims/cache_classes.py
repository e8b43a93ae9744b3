"""Cache classes that were removed or changed, served by those of kvcompat."""

from typing import Any

from transformers import cache_utils

import kvcompat
from kvcompat.downstream.functions import is_third_party_class, traits
from kvcompat.downstream.old_static import SlidingWindowCache, become
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.removed import export, refusal

_LIST_SIGNS = {"key_cache", "value_cache", "_seen_tokens", "seen_tokens"}
_LAYER_SIGNS = {"layers", "layer_class_to_replicate"}


def subclasses(patches: Patches) -> None:
    """A cache class written for the list API gets the kvcompat class of the same name as its base."""
    ours = {getattr(cache_utils, name): getattr(kvcompat, name) for name in ("Cache", "DynamicCache")}

    def visit(cls: type) -> None:
        if not is_third_party_class(cls) or not set(cls.__bases__) & set(ours):
            return
        methods = [traits(member) for member in vars(cls).values()]
        names = {name for method in methods for name in (*method.names, *method.parameters)}
        if not names & _LAYER_SIGNS and (names & {*_LIST_SIGNS, "cache_kwargs"} or cache_utils.Cache in cls.__bases__):
            patches.rebase(cls, *(ours.get(base, base) for base in cls.__bases__))
            patches.rerun_subclass_hook(cls)

    patches.each_subclass(cache_utils.Cache, visit)


def bare_base(patches: Patches) -> None:
    """`Cache()` takes no arguments."""

    def init(original: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
        if not args and not kwargs:
            name = next(name for name in traits(original).parameters if name.startswith("layer_class"))
            kwargs = {name: cache_utils.DynamicLayer}
        original(cache, *args, **kwargs)

    patches.wrap(cache_utils.Cache, "__init__", init)


def static_arguments(patches: Patches) -> None:
    """`StaticCache(config, max_batch_size, max_cache_len, device, dtype)` keeps the meaning of each position."""
    classes = [vars(cache_utils).get(name) for name in ("StaticCache", "HybridCache", "SlidingWindowCache")]

    def init(original: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
        old_order = (len(args) > 2 and not isinstance(args[2], bool)) or (len(args) == 2 and "max_cache_len" in kwargs)
        if old_order and type(cache) in classes:
            become(cache, kvcompat.StaticCache, *args, **kwargs)
        else:
            original(cache, *args, **kwargs)
            cache._asked_length = kwargs.get(
                "max_cache_len", args[1] if len(args) > 1 else None
            )  # sliding layers cap it

    for cls in dict.fromkeys(filter(None, classes)):
        patches.wrap(cls, "__init__", init)


def dropped_arguments(patches: Patches) -> None:
    """`DynamicCache` takes `num_hidden_layers`, and `StaticCache` takes `batch_size`."""

    def dynamic(original: Any, cache: Any, *args: Any, num_hidden_layers: Any = None, **kwargs: Any) -> None:
        original(cache, *args[1:] if args and isinstance(args[0], int) else args, **kwargs)

    def static(original: Any, cache: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        original(cache, *args, **kwargs if batch_size is None else {"max_batch_size": batch_size, **kwargs})

    patches.wrap(cache_utils.DynamicCache, "__init__", dynamic)
    if "batch_size" not in traits(cache_utils.StaticCache.__init__).parameters:
        patches.wrap(cache_utils.StaticCache, "__init__", static)


def sink_cache(patches: Patches) -> None:
    """`SinkCache` is `kvcompat.SinkCache`."""
    export(patches, "cache_utils", {"SinkCache": kvcompat.SinkCache}, top_level=True, replace=True)


def hybrid_cache(patches: Patches) -> None:
    """`HybridCache` and `SlidingWindowCache` make a `kvcompat.StaticCache`, from the old arguments."""
    classes: dict[str, Any] = dict.fromkeys(("HybridCache", "HybridChunkedCache"), kvcompat.HybridCache)
    classes["SlidingWindowCache"] = SlidingWindowCache
    export(patches, "cache_utils", classes, top_level=True, replace=True)


def removed_classes(patches: Patches) -> None:
    """The offloaded caches are kvcompat's. `MambaCache` and the classes of the quantising backends refuse."""
    names = ("OffloadedCache", "OffloadedStaticCache")
    classes = {name: getattr(kvcompat, name) for name in names}
    for name in ("QuantoQuantizedCache", "HQQQuantizedCache", "QuantizedCacheConfig"):
        classes[name] = refusal(name, "use kvcompat.QuantizedCache(nbits, q_group_size, residual_length)")
    for name in ("CacheConfig", "StaticCacheConfig"):
        classes[name] = refusal(name, "pass its fields to the cache itself")
    classes["MambaCache"] = refusal("MambaCache", "keep the convolution and SSM states in a class of your own")
    export(patches, "cache_utils", classes, top_level=True)
