"""The functions that build and apply attention masks, as old models call them."""

from importlib import import_module
from typing import Any

from torch import Tensor
from transformers import PretrainedConfig, modeling_attn_mask_utils, modeling_utils

from kvcompat.adapters.release import within
from kvcompat.adapters.upstream import KEYWORD
from kvcompat.downstream.callers import third_party_caller
from kvcompat.downstream.families import each_family
from kvcompat.downstream.functions import is_third_party_class, traits
from kvcompat.downstream.patches import Patches

_NARROW = "sliding_window_counts_current_token"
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
        caller = third_party_caller() if (kwargs.get("sliding_window") or 0) > 1 else None
        if caller is not None and _has_narrow_window(getattr(caller.f_locals.get("self"), "config", None)):
            kwargs["sliding_window"] -= 1
        return original(*args, **kwargs)

    def fields(original: Any, config: Any) -> Any:
        """Saving overwrites the release, so the file gets a field that says the same."""
        slides = is_third_party_class(type(config)) and getattr(config, "sliding_window", None)
        return original(config) | ({_NARROW: True} if slides and _has_narrow_window(config) else {})

    for name in ("_prepare_4d_causal_attention_mask", "_prepare_4d_causal_attention_mask_for_sdpa"):
        patches.wrap(modeling_attn_mask_utils, name, mask)
    patches.wrap(PretrainedConfig, "to_dict", fields)


def _has_narrow_window(config: Any) -> bool:
    saved_by = getattr(config, "transformers_version", None)
    return bool(getattr(config, _NARROW, saved_by and within(before="4.39", version=saved_by)))


def unmasked_padding(patches: Patches) -> None:
    """`AttentionMaskConverter._unmask_unattended` takes the padding mask and the value to write."""

    def unmask(original: Any, *args: Any, **kwargs: Any) -> Any:
        return (_unmask_padding if len(args) + len(kwargs) == 3 else original)(*args, **kwargs)

    patches.wrap(modeling_attn_mask_utils.AttentionMaskConverter, "_unmask_unattended", unmask)


def _unmask_padding(expanded_mask: Tensor, attention_mask: Tensor, unmasked_value: float) -> Tensor:
    padding = (attention_mask.cumsum(1) == 0)[:, -expanded_mask.shape[-2] :, None]
    return expanded_mask.masked_fill(padding[:, None] if expanded_mask.ndim == 4 else padding, unmasked_value)
