"""The attention modules and decoder layers of the Llama-like models, as old code imports and calls them."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import cache_utils

from kvcompat.downstream.callers import third_party_caller, values_unpacked
from kvcompat.downstream.families import Family, each_family
from kvcompat.downstream.functions import traits
from kvcompat.downstream.old_attention import causal_mask, flash_forward, old_attribute, sliding_window
from kvcompat.downstream.patches import Patches

BACKENDS = {"sdpa": "SdpaAttention", "flash_attention_2": "FlashAttention2"}
_OLD_ORDER = (
    *("hidden_states", "attention_mask", "position_ids", "past_key_value", "output_attentions", "use_cache"),
    *("cache_position", "position_embeddings"),
)
_ONCE_IMPORTED = (
    *("math", "typing", "torch.nn", "transformers.modeling_outputs", "transformers.modeling_attn_mask_utils"),
    *("transformers.cache_utils", "transformers.utils", "transformers.pytorch_utils"),
    "transformers.modeling_flash_attention_utils",
)


class _Backend(type):
    def __instancecheck__(cls: Any, module: Any) -> bool:
        runs_it = type(module) is cls.__base__ and module.config._attn_implementation == vars(cls).get("_backend", "")
        return runs_it or super().__instancecheck__(module)


def attention_classes(patches: Patches) -> None:
    """`LlamaSdpaAttention`, `LlamaFlashAttention2` and their kin are working classes, with the old attributes."""

    def visit(family: Family) -> None:
        attention = family.part("Attention")
        if family.part("SdpaAttention") is not None:
            return
        classes = {"eager": attention}
        for backend, suffix in BACKENDS.items():
            members = {"_backend": backend, "__module__": attention.__module__}
            classes[backend] = _Backend(family.prefix + suffix, (attention,), members)
            patches.set(family.module, family.prefix + suffix, classes[backend])
        patches.add(family.module, f"{family.prefix.upper()}_ATTENTION_CLASSES", classes)
        patches.set(attention, "__getattr__", old_attribute)

    each_family(patches, visit)


def flash_method(patches: Patches) -> None:
    """Attention has its `_flash_attention_forward` method, which runs on SDPA."""
    each_family(
        patches, lambda family: patches.add(family.part("Attention"), "_flash_attention_forward", flash_forward)
    )


def module_names(patches: Patches) -> None:
    """A modelling module offers the helpers and docstrings that it used to hold."""

    def missing(module: Any, name: str) -> Any:
        if third_party_caller() is not None and not name.startswith("__"):
            if name.endswith(("_DOCSTRING", "_FOR_DOC")):
                return ""
            if name == "logger":
                return import_module("transformers.utils.logging").get_logger(module.__name__)
            for home in map(import_module, _ONCE_IMPORTED):
                if name == home.__name__ or name in vars(home):
                    return vars(home).get(name, home)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    each_family(patches, lambda family: patches.add(family.module, "__getattr__", partial(missing, family.module)))


def mask_method(patches: Patches) -> None:
    """`_update_causal_mask` exists, for a replaced `forward` of the model."""

    def mask(model: Any, attention_mask: Any, new: torch.Tensor, cache_position: Any, *args: Any, **kwargs: Any) -> Any:
        if "flash" in model.config._attn_implementation:
            return attention_mask if attention_mask is not None and not attention_mask.all() else None
        return causal_mask(attention_mask, new, int(cache_position[0]), sliding_window(model.config))

    each_family(patches, lambda family: patches.add(family.part("Model"), "_update_causal_mask", mask))


def old_callers(patches: Patches) -> None:
    """Attention modules and decoder layers take `past_key_value`, find their own positions and return tuples."""

    def visit(family: Family) -> None:
        attention, layer = family.part("Attention"), family.part("DecoderLayer")
        if layer is None or not isinstance(family.part("SdpaAttention"), (_Backend, type(None))):
            return
        patches.wrap(attention, "forward", _attend)
        patches.wrap(layer, "forward", _run_layer)
        # Gradient checkpointing works only if its wrapper is the outermost one, and this hook adds another.
        patches.rerun_subclass_hook(layer)

    each_family(patches, visit)


def _old_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, if the call follows an old convention."""
    positions_second = len(args) > 1 and isinstance(args[1], tuple)
    if not positions_second and third_party_caller() is not None:
        named = dict(zip(_OLD_ORDER, args, strict=False)) | kwargs
        if named.get("position_embeddings") is None or "past_key_value" in named:
            return named
    return None


def _translate(original: Any, attention: Any, named: dict[str, Any]) -> Any:
    """Bring `named` up to date in place. The result gives the cache back in the form that it came in."""
    forward, hidden = traits(original), named["hidden_states"]
    past = next(
        (p for n in ("past_key_value", "past_key_values", "cache") if (p := named.pop(n, None)) is not None), None
    )
    index, as_pair = (
        attention.layer_idx or 0,
        isinstance(past, tuple | list) or (past is None and named.get("use_cache")),
    )
    cache: Any = past
    if as_pair:
        cache, attention.layer_idx = cache_utils.DynamicCache(), index
        if past is not None:
            cache.update(*past, index)
    if named.get("position_embeddings") is None:
        positions = named.get("position_ids")
        if positions is None:
            seen = 0 if cache is None else cache.get_seq_length(index)
            positions = torch.arange(hidden.shape[1], device=hidden.device)[None] + seen
        named["position_embeddings"] = attention.rotary_emb(hidden, positions)
    named.setdefault("attention_mask", None)
    named.pop("padding_mask", None)
    named[forward.cache_name or "past_key_values"] = cache
    return lambda: (cache.key_cache[index], cache.value_cache[index]) if as_pair else cache


def _attend(original: Any, attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = _old_call(args, kwargs)
    if named is None:
        return original(attention, *args, **kwargs)
    count = values_unpacked(third_party_caller()) or (3 if named.get("position_embeddings") is None else 2)
    present = _translate(original, attention, named)
    return (*original(attention, **named)[:2], present())[:count]


def _run_layer(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = _old_call(args, kwargs)
    if named is None:
        return original(layer, *args, **kwargs)
    wants_tuple = "output_attentions" in named or named.get("position_embeddings") is None
    present, weights = _translate(original, layer.self_attn, named), []
    with layer.self_attn.register_forward_hook(lambda _, inputs, outputs: weights.append(outputs[1])):
        outputs = original(layer, named.pop("hidden_states"), **named)
    if not wants_tuple:
        return outputs
    hidden, *rest = outputs if isinstance(outputs, tuple) else (outputs,)
    router = rest[-1:] if named.get("output_router_logits") else []
    return (
        hidden,
        *weights[: bool(named.get("output_attentions"))],
        *[present()][: bool(named.get("use_cache"))],
        *router,
    )
