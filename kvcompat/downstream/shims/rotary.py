"""The rotary embedding of the Llama-like models, as old code builds and calls it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvcompat.downstream.families import Family, each_family
from kvcompat.downstream.functions import traits
from kvcompat.downstream.patches import Patches


def old_signatures(patches: Patches) -> None:
    """`RotaryEmbedding(dim, ...)`, its `seq_len=` tables and `apply_rotary_pos_emb(..., position_ids)` work."""

    def visit(family: Family) -> None:
        rotary = family.part("RotaryEmbedding")
        if "seq_len" in traits(rotary.forward).parameters:
            return
        patches.wrap(rotary, "__init__", partial(_init, family))
        patches.wrap(rotary, "forward", _tables)
        patches.wrap(family.module, "apply_rotary_pos_emb", _apply)
        for kind, word in (("linear", "Linear"), ("dynamic", "DynamicNTK")):
            name = f"{family.prefix}{word}ScalingRotaryEmbedding"
            patches.add(family.module, name, type(name, (rotary,), {"_scaling": kind, "__module__": rotary.__module__}))

    each_family(patches, visit)


def _init(family: Family, original: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    if not (args and isinstance(args[0], int)) and "dim" not in kwargs:
        original(module, *args, **kwargs)
        return
    given: dict[str, Any] = {"max_position_embeddings": 2048, "base": 10000, "device": None, "scaling_factor": 1.0}
    given |= dict(zip(("dim", *given), args, strict=False)) | kwargs
    kind = getattr(module, "_scaling", None)
    config = given.pop("config", None) or family.part("Config")(
        hidden_size=given["dim"],
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=given["dim"],
        max_position_embeddings=given["max_position_embeddings"],
        rope_scaling=kind and {"rope_type": kind, "factor": float(given["scaling_factor"])},
        **dict.fromkeys(("rope_theta", "rotary_emb_base"), float(given["base"])),
        **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), 1.0),
    )
    original(module, config=config)
    module.to(given["device"])
    for name in ("dim", "base", "max_position_embeddings", "scaling_factor"):
        vars(module).setdefault(name, given[name])
    if hasattr(module, "_set_cos_sin_cache"):
        module._set_cos_sin_cache(module.max_position_embeddings, module.inv_freq.device, torch.get_default_dtype())


def _tables(original: Any, module: Any, x: Tensor, position_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
    length = kwargs.pop("seq_len", None)
    if isinstance(position_ids, Tensor):
        return original(module, x, position_ids, *args, **kwargs)
    length = length or position_ids
    if hasattr(module, "_set_cos_sin_cache"):  # a subclass's own scaling
        if length > module.max_seq_len_cached:
            module._set_cos_sin_cache(length, x.device, x.dtype)
        return module.cos_cached[..., :length, :].to(x.dtype), module.sin_cached[..., :length, :].to(x.dtype)
    cos, sin = original(module, x, torch.arange(length, device=x.device)[None])
    return cos[0], sin[0]


def _apply(original: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and not isinstance(args[0], int):
        kwargs["position_ids"], args = args[0], args[1:]
    if args:
        kwargs["unsqueeze_dim"] = args[0]
    positions = kwargs.pop("position_ids", None)
    if positions is not None and cos.ndim != 3:  # a table with a row for each position
        cos, sin = cos.flatten(0, -2)[positions], sin.flatten(0, -2)[positions]
    return original(q, k, cos, sin, **kwargs)
