"""Old attention and decoder-layer `forward`s inside a shipped model."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel, cache_utils

from kvcompat.downstream.cache_choice import keep_every_token
from kvcompat.downstream.callers import assigned_name, calling_frame, values_unpacked
from kvcompat.downstream.families import is_built_like_llama
from kvcompat.downstream.functions import CACHE_NAMES, Traits, is_third_party_class, traits
from kvcompat.downstream.old_attention import causal_mask, sliding_window
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.shims.shipped_parts import BACKENDS
from kvcompat.errors import CacheError
from kvcompat.torch_private import children

_ATTENTION = ("self_attn", "attention", "attn", "self_attention")
_HELPERS = {"_attn", "_attn_projections_and_rope", "_merge_heads", "_split_heads", "_upcast_and_reordered_attn"}
_FUSED = ("scaled_dot_product", "flash", "ALL_ATTENTION_FUNCTIONS")
# An attention class from before 4.35 has no `layer_idx` or `is_causal`. These stand in for them.
_places: WeakKeyDictionary[Any, tuple[int, bool]] = WeakKeyDictionary()


def replaced_forwards(patches: Patches) -> None:
    """A replaced `forward` gets the keywords, mask and cache that it was written for, and may return three values.

    It can be replaced on a class or on a module, at any time, so each call of a model looks at that model's layers.
    """
    bridged: set[type] = set()
    switched: WeakKeyDictionary[Any, type] = WeakKeyDictionary()

    def switch_back() -> None:
        for module, cls in switched.items():
            module.__class__ = cls

    def call(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not any(_is_shipped_model(base) for base in type(model).__mro__):
            return original(model, *args, **kwargs)
        found = False
        for module, index, is_layer in _parts(model):
            if (variant := _patched_backend_class(module)) is not None:
                switched[module], module.__class__ = type(module), variant
            if _is_old(traits(module.forward)):
                found = True
                if not is_layer:
                    _places[module] = index, is_built_like_llama(type(model))
                if not bridged & set(type(module).__mro__):
                    bridged.add(type(module))
                    patches.wrap(type(module), "__call__", partial(_call_part, is_layer))
        if found and not traits(model.forward).is_third_party:
            _prepare_model_call(model, args, kwargs)
        return original(model, *args, **kwargs)

    patches.on_close(switch_back)
    patches.wrap(PreTrainedModel, "__call__", call)


def _is_shipped_model(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def _parts(model: Any) -> Iterator[tuple[Any, int, bool]]:
    for layers in children(model).values():
        for index, layer in enumerate(layers if isinstance(layers, torch.nn.ModuleList) else ()):
            for name in _ATTENTION:
                if layer is not None and children(layer).get(name) is not None:
                    yield from ((layer, index, True), (children(layer)[name], index, False))
                    break


def _patched_backend_class(module: Any) -> type | None:
    """`LlamaSdpaAttention`, if old code has set its `forward` and this is a `LlamaAttention` that runs SDPA."""
    cls = type(module)
    if is_third_party_class(cls) or not cls.__subclasses__():
        return None
    suffix = BACKENDS.get(getattr(vars(module).get("config"), "_attn_implementation", ""))
    variant = suffix and vars(sys.modules[cls.__module__]).get(cls.__name__.replace("Attention", suffix))
    return variant if variant and variant.__base__ is cls and {"forward", "_backend"} <= vars(variant).keys() else None


def _is_old(forward: Traits) -> bool:
    return forward.is_third_party and forward.cache_name not in (None, "cache")


def _prepare_model_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    forward = traits(model.forward)
    named = dict(zip(forward.parameters, args, strict=False)) | kwargs
    key = next((name for name in ("past_key_values", "cache") if name in named), forward.cache_name)
    cache: Any = named.get(key or "")
    use_cache = getattr(model.config, "use_cache", False) if named.get("use_cache") is None else named["use_cache"]
    slides = hasattr(cache_utils, "DynamicSlidingWindowLayer") and sliding_window(model.config)
    if slides and key and cache is None and use_cache and key not in forward.parameters[: len(args)]:
        cache = kwargs[key] = cache_utils.DynamicCache(config=model.config)
    if slides:
        keep_every_token(cache)
    tokens = named.get("input_ids") if named.get("inputs_embeds") is None else named["inputs_embeds"]
    if tokens is None:
        return
    rows, new = tokens.shape[:2]
    seen = cache.get_seq_length() if isinstance(cache, cache_utils.Cache) else 0
    mask: Any = kwargs.get("attention_mask")
    padded = isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask.all()
    if padded and mask.shape[1] > seen + new and model.config._attn_implementation in ("eager", "sdpa"):
        # The old code has evicted tokens. It used to get a mask for all of them, and cuts that in its own way.
        like = torch.empty(rows, new, 0, dtype=model.dtype, device=tokens.device)
        kwargs["attention_mask"] = causal_mask(mask, like, mask.shape[1] - new, sliding_window(model.config))
    if named.get("cache_position") is None and forward.takes("cache_position"):
        kwargs["cache_position"] = torch.arange(new, device=tokens.device) + seen


def _call_part(is_layer: bool, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward, caller = traits(module.forward), calling_frame()
    name = forward.cache_name
    if name is None or not _is_old(forward):
        return original(module, *args, **kwargs)
    if gone := sorted(method for method in forward.names & _HELPERS if not hasattr(module, method)):
        raise CacheError(
            f"the forward set on {type(module).__name__} calls {', '.join(gone)}, which transformers has removed "
            "from that class; define them on the class too"
        )
    given = [kwargs.pop(key) for key in CACHE_NAMES if key in kwargs]
    cache = next((value for value in given if value is not None), None)
    if given:
        kwargs[name] = cache
        if "use_cache" in forward.parameters and cache is not None:
            kwargs["use_cache"] = True
    kwargs = {key: value for key, value in kwargs.items() if forward.takes(key)}
    if is_layer:
        outputs = original(module, *args, **kwargs)
        return outputs[0] if isinstance(outputs, tuple) and assigned_name(caller) == "hidden_states" else outputs

    place, is_decoder = _places.get(module, (0, False))
    index = place if getattr(module, "layer_idx", None) is None else module.layer_idx
    is_object = isinstance(cache, cache_utils.Cache)
    if "attention_mask" in kwargs and (is_object or cache is None) and getattr(module, "is_causal", is_decoder):
        seen = partial(cache.get_seq_length, index) if cache is not None else int
        hidden = args[0] if args else kwargs["hidden_states"]
        kwargs["attention_mask"] = _old_mask(module, forward, kwargs["attention_mask"], hidden, seen)
    if is_object and name in forward.indexed and "update" not in forward.names:
        outputs = _call_with_pair(partial(original, module, *args), kwargs, name, index)
    else:
        outputs = original(module, *args, **kwargs)
    count = values_unpacked(caller)
    return outputs if count is None else (*outputs, cache)[:count]


def _old_mask(module: Any, forward: Traits, mask: Any, hidden: torch.Tensor, seen: Callable[[], int]) -> Any:
    """SDPA now gets a boolean mask or none, where attention written out by hand adds the mask to its scores."""
    if isinstance(mask, torch.Tensor):
        return causal_mask(mask, hidden, 0) if mask.ndim == 4 else mask
    fused = any(sign in name for name in forward.names for sign in _FUSED)
    runs_sdpa = getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
    return causal_mask(None, hidden, int(seen())) if mask is None and runs_sdpa and not fused else mask


def _call_with_pair(attend: Any, kwargs: dict[str, Any], name: str, index: int) -> tuple[Any, ...]:
    """Up to 4.35 attention took its layer's keys and values, and returned the longer ones."""
    cache = kwargs[name]
    if not isinstance(cache, cache_utils.DynamicCache):
        raise CacheError(f"this attention replaces its keys and values, so it needs a DynamicCache, not {cache!r}")
    outputs = attend(**{**kwargs, name: cache[index] if cache.get_seq_length(index) else None})
    present = next(value for value in outputs[1:] if isinstance(value, tuple | list))
    for held, tensor in zip((cache.key_cache, cache.value_cache), present, strict=True):
        if index < len(held):
            held[index] = tensor
        else:
            held.append(tensor)
    if index == 0:
        cache._seen_tokens = cache.get_seq_length()
    output, weights, *_ = *(value for value in outputs if value is not present), None
    return output, weights, cache
