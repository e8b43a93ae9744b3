"""The functions that build and apply attention masks, as old models call them."""

from importlib import import_module
from typing import Any

from torch import Tensor
from transformers import modeling_attn_mask_utils, modeling_utils

from kvcompat.adapters.upstream import KEYWORD
from kvcompat.downstream.callers import foreign_caller
from kvcompat.downstream.families import each_family
from kvcompat.downstream.functions import traits
from kvcompat.downstream.patches import Patches

_BUILDERS = ("causal_mask", "sliding_window_causal_mask", "chunked_causal_mask", "masks_for_generate")
_OLD_ORDER = ("config", "inputs_embeds", "attention_mask", "cache_position", KEYWORD, "position_ids")


def mask_builders(patches: Patches) -> None:
    """`create_causal_mask` and its kin take `input_embeds` and `cache_position`."""

    def build(original: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and isinstance(args[3], Tensor):
            args, kwargs = (), dict(zip(_OLD_ORDER, args, strict=False)) | kwargs
        if "input_embeds" in kwargs:
            kwargs["inputs_embeds"] = kwargs.pop("input_embeds")
        if not takes_positions:
            kwargs.pop("cache_position", None)
        return original(*args, **kwargs)

    module = import_module("transformers.masking_utils")
    takes_positions = "cache_position" in traits(module.create_causal_mask).parameters
    for name in _BUILDERS:
        patches.wrap(module, f"create_{name}", build)


def wide_masks(patches: Patches) -> None:
    """The attention functions cut a mask that is wider than the keys, and SDPA ignores `softcap`."""

    def attend(original: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        mask = args[0] if args else kwargs.pop("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[-1] > key.shape[-2]:
            mask = mask[..., : key.shape[-2]]
        if "softcap" in kwargs and original is shipped and "past_key_value" in traits(module.forward).parameters:
            del kwargs["softcap"]  # SDPA used to ignore it
        return original(module, query, key, value, mask, *args[1:], **kwargs)

    sdpa, table = import_module("transformers.integrations.sdpa_attention"), modeling_utils.ALL_ATTENTION_FUNCTIONS
    shipped = sdpa.sdpa_attention_forward
    patches.wrap(sdpa, "sdpa_attention_forward", attend)
    if table["sdpa"] is shipped:
        table.register("sdpa", sdpa.sdpa_attention_forward)
        patches.on_close(table.register, "sdpa", shipped)
    each_family(patches, lambda family: patches.wrap(family.module, "eager_attention_forward", attend))


def window_width(patches: Patches) -> None:
    """For a checkpoint saved before 4.39, the mask helpers count the current token as part of the sliding window."""

    def mask(original: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 5:
            kwargs["sliding_window"], args = args[-1], args[:-1]
        if (kwargs.get("sliding_window") or 0) > 1 and (caller := foreign_caller()) is not None:
            saved_by = getattr(getattr(caller.f_locals.get("self"), "config", None), "transformers_version", None)
            if saved_by and [int(number) for number in saved_by.split(".")[:2]] < [4, 39]:
                kwargs["sliding_window"] -= 1
        return original(*args, **kwargs)

    for name in ("_prepare_4d_causal_attention_mask", "_prepare_4d_causal_attention_mask_for_sdpa"):
        patches.wrap(modeling_attn_mask_utils, name, mask)
