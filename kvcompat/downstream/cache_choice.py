"""Which cache, if any, an old model should get."""

from typing import Any

from transformers import cache_utils

from kvcompat.adapters import upstream
from kvcompat.caches.base import Cache
from kvcompat.downstream import eras
from kvcompat.downstream.functions import Traits, defined_by_third_party, is_third_party_class, traits
from kvcompat.downstream.old_static import HybridCache, StaticCache, become, without_windows
from kvcompat.errors import CacheError

_STATIC = ("static", "sliding_window", "hybrid", "hybrid_chunked")


def static_class(model: Any) -> Any:
    """The fixed-size cache that the model builds its own masks for; None if the release's own will do."""
    mask = traits(getattr(model.base_model, "_update_causal_mask", None))
    if not (upstream.ASKS_MASK_SIZES and mask.is_third_party):
        return None
    settings = getattr(model, "generation_config", None)
    hybrid = "HybridCache" in mask.names or getattr(settings, "cache_implementation", None) == "hybrid"
    return HybridCache if hybrid else StaticCache


def expects_static_cache(model: Any, config: Any) -> bool:
    asked, cls = config.cache_implementation in _STATIC, static_class(model)
    if asked and defined_by_third_party(type(model), "_setup_cache"):
        raise CacheError(
            f"{type(model).__name__} keeps a static cache inside its layers, which `generate` no longer sets up; "
            "drop cache_implementation"
        )
    return cls is HybridCache or (asked and cls is not None)


def expects_cache(model: Any, config: Any, own_preparation: Traits | None) -> bool:
    """Before 4.42 the first step had no cache, and old code takes any cache to mean that the prompt is done."""
    if config.cache_implementation not in (None, "dynamic", "dynamic_full"):
        return True
    if not eras.uses_cache_objects(model) or getattr(model, "_is_stateful", False):
        return False
    if own_preparation is None:
        return True
    reorders_tuples = defined_by_third_party(type(model), "_reorder_cache")
    makes_its_own = any(name.endswith("Cache") and not hasattr(cache_utils, name) for name in own_preparation.names)
    return "cache_position" in own_preparation.parameters and not (reorders_tuples or makes_its_own)


def slides_by_itself(model: Any) -> bool:
    """Old attention applies its sliding window itself, and builds masks for all the tokens seen."""
    return traits(model.forward).is_third_party and not getattr(getattr(model, "config", None), "layer_types", None)


def fit(cache: Any, model: Any) -> None:
    """Give an empty cache the layers that an old model builds its masks for."""
    if not isinstance(cache, cache_utils.Cache) or not slides_by_itself(model):
        return
    if not isinstance(cache, upstream.StaticCache):
        keep_every_token(cache)
        return
    cls = static_class(model)
    if cls and not (isinstance(cache, cls) or is_third_party_class(type(cache)) or cache.get_seq_length()):
        length = vars(cache).get("_asked_length") or cache.max_cache_len
        become(cache, cls, model.config, max_cache_len=length, offloading=getattr(cache, "offloading", False))


def keep_every_token(cache: Any) -> None:
    """Make the sliding layers of an empty, growing cache full ones."""
    if (
        not isinstance(cache, cache_utils.DynamicCache)
        or not any(getattr(cache, "is_sliding", ()))
        or cache.get_seq_length()
    ):
        return
    if isinstance(cache, Cache):
        cache.kv_state.follow(without_windows(cache.kv_state.planned))
    else:
        sliding = cache_utils.DynamicSlidingWindowLayer
        cache.layers[:] = [cache_utils.DynamicLayer() if type(layer) is sliding else layer for layer in cache.layers]
