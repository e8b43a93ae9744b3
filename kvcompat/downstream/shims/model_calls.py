"""Calls of a whole model, where the caller and the model disagree about the cache."""

from typing import Any

import torch
from packaging.version import Version
from transformers import GenerationMixin, PreTrainedModel, cache_utils

from kvcompat.adapters import plan
from kvcompat.downstream import eras
from kvcompat.downstream.cache_choice import fit
from kvcompat.downstream.callers import third_party_caller
from kvcompat.downstream.functions import traits
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.releases.requirement import requirement_of
from kvcompat.downstream.tuples import is_tuple_cache, require_standard_layout, to_cache, to_tuples

# What transformers adds to a call by itself. Any other unknown keyword is the user's mistake, and stays an error.
_ADDED = ("cache_position", "logits_to_keep", "is_first_iteration", "next_sequence_length")
_FIRST_WITHOUT_TUPLES = Version("4.47.0.dev0")


def old_keywords(patches: Patches) -> None:
    """An old `forward` gets the cache as `past_key_values`, and no keyword that was invented after it."""
    patches.wrap(PreTrainedModel, "__call__", _rename)


def _rename(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and (forward := traits(model.forward)).is_third_party:
        if "cache" in kwargs and forward.cache_name not in (None, "cache") and kwargs.get(forward.cache_name) is None:
            kwargs[forward.cache_name] = kwargs.pop("cache")
        kwargs = {key: value for key, value in kwargs.items() if key not in _ADDED or forward.takes(key)}
    return original(model, *args, **kwargs)


def whole_caches(patches: Patches) -> None:
    """A cache made from a config keeps every token for an old model, which applies its sliding window itself."""

    def call(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            fit(kwargs.get("past_key_values"), model)
        return original(model, *args, **kwargs)

    patches.wrap(PreTrainedModel, "__call__", call)


def tuples_for_new_models(patches: Patches) -> None:
    """A model that needs a cache object takes tuples or lists of tensors, and then returns tuples."""
    patches.wrap(PreTrainedModel, "__call__", _call_with_object)
    patches.wrap(GenerationMixin, "generate", _generate_with_object)


def _as_object(model: Any, past: Any) -> Any:
    """The cache object for tuples that the model cannot take as they are, or None."""
    if type(past) not in (tuple, list) or not is_tuple_cache(past) or traits(model.forward).is_third_party:
        return None
    if not getattr(model, "_supports_cache_class", True) or not eras.uses_cache_objects(model):
        return None
    return to_cache(past, len(past[0]) == 4 if past else model.config.is_encoder_decoder)


def _call_with_object(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    past = kwargs.get("past_key_values")
    cache = _as_object(model, () if past is None and _expects_tuples(model, args, kwargs) else past)
    if cache is None:
        return original(model, *args, **kwargs)
    outputs = original(model, *args, **{**kwargs, "past_key_values": cache})
    return _swap(outputs, lambda value: value is cache, cache.to_legacy_cache())


def _expects_tuples(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Up to 4.46 a model that was given no cache returned tuples, which its caller may pass in several times."""
    caller = third_party_caller()
    required = caller and requirement_of(caller.f_code.co_filename)
    if not (caller and required and required.is_capped and Version(required.release) < _FIRST_WITHOUT_TUPLES):
        return False
    if len(args) > 2 or isinstance(caller.f_locals.get("self"), PreTrainedModel) or kwargs.get("cache") is not None:
        return False
    config, use_cache = model.config, kwargs.get("use_cache")
    decodes = model.can_generate() or any(getattr(each, "is_causal", False) for each in model.modules())
    uses_cache = getattr(config, "use_cache", False) and not model.training if use_cache is None else use_cache
    return bool(uses_cache and decodes and traits(model.forward).cache_name and not plan.has_special_layers(config))


def _generate_with_object(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    cache = _as_object(model, kwargs.get("past_key_values"))
    return original(model, *args, **(kwargs if cache is None else {**kwargs, "past_key_values": cache}))


def _swap(outputs: Any, is_cache: Any, replacement: Any) -> Any:
    if isinstance(outputs, tuple):
        return tuple(replacement if is_cache(value) else value for value in outputs)
    for key in [key for key, value in outputs.items() if is_cache(value)]:
        outputs[key] = replacement
    return outputs


def objects_for_old_models(patches: Patches) -> None:
    """A model that knows only tuples takes a cache object, and its new tokens are written to that object."""
    patches.wrap(PreTrainedModel, "__call__", _call_with_tuples)


def _call_with_tuples(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    cache = kwargs.get("past_key_values")
    if torch.compiler.is_compiling() or not isinstance(cache, cache_utils.Cache):
        return original(model, *args, **kwargs)
    if not traits(model.forward).is_third_party or eras.uses_cache_objects(model):
        return original(model, *args, **kwargs)
    seen = int(cache.get_seq_length())
    outputs = original(model, *args, **{**kwargs, "past_key_values": to_tuples(cache), "use_cache": True})
    values = outputs if isinstance(outputs, tuple) else [outputs.get("past_key_values")]
    layers: Any = next((value for value in values if isinstance(value, tuple | list)), None)
    names = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
    tokens = next(value for value in (*map(kwargs.get, names), *args) if value is not None)
    total = seen + tokens.shape[1]
    require_standard_layout(layers, model, len(tokens), total, f"fill a {type(cache).__name__}")
    step = {"cache_position": torch.arange(seen, total, device=tokens.device)}
    own = getattr(cache, "self_attention_cache", cache)
    for index, (keys, values, *cross) in enumerate(layers):
        own.update(keys[:, :, seen:], values[:, :, seen:], index, step)
        if cross and own is not cache and seen == 0:
            cache.cross_attention_cache.update(*cross, index)
            cache.is_updated[index] = True
    return _swap(outputs, lambda value: value is layers, cache)
