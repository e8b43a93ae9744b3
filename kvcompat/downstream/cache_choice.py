"""Which cache, if any, `generate` should make for an old model."""

from typing import Any

from transformers import cache_utils

from kvcompat.adapters.upstream import ASKS_MASK_SIZES
from kvcompat.downstream import eras
from kvcompat.downstream.functions import Traits, defined_by_foreign_class, traits


def expects_hybrid_cache(model: Any, config: Any) -> bool:
    """Whether the model builds its masks for a `HybridCache` that the release no longer makes."""
    mask = traits(getattr(model.base_model, "_update_causal_mask", None))
    asked = "hybrid" in (config.cache_implementation, model.generation_config.cache_implementation)
    return ASKS_MASK_SIZES and mask.foreign and (asked or "HybridCache" in mask.names)


def expects_cache(model: Any, config: Any, own_preparation: Traits | None) -> bool:
    """Before 4.42 the first step had no cache, and old code takes any cache to mean that the prompt is done."""
    if config.cache_implementation not in (None, "dynamic", "dynamic_full"):
        return True
    if not eras.uses_cache_objects(model) or getattr(model, "_is_stateful", False):
        return False
    if own_preparation is None:
        return True
    reorders_tuples = defined_by_foreign_class(type(model), "_reorder_cache")
    makes_its_own = any(name.endswith("Cache") and not hasattr(cache_utils, name) for name in own_preparation.names)
    return "cache_position" in own_preparation.parameters and not (reorders_tuples or makes_its_own)


def must_keep_every_token(model: Any, made: Any) -> bool:
    """Old attention applies its sliding window itself, and builds masks for all the tokens seen."""
    plain = type(made) is cache_utils.DynamicCache and not getattr(made, "offloading", False)
    return plain and traits(model.forward).foreign and not getattr(model.config, "layer_types", None)
