"""Methods and flags that old models inherited from `PreTrainedModel`."""

from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvcompat.downstream import eras
from kvcompat.downstream.functions import is_third_party_class, traits
from kvcompat.downstream.patches import Patches


def mask_methods(patches: Patches) -> None:
    """`get_head_mask`, `get_extended_attention_mask` and `invert_attention_mask` exist."""
    patches.add(PreTrainedModel, "get_head_mask", _head_mask)
    patches.add(PreTrainedModel, "get_extended_attention_mask", _extended_mask)
    patches.add(PreTrainedModel, "invert_attention_mask", _inverted_mask)


def _head_mask(model: Any, head_mask: Tensor | None, num_hidden_layers: int, is_attention_chunked: bool = False) -> Any:
    if head_mask is None:
        return [None] * num_hidden_layers
    if head_mask.ndim < 3:
        head_mask = head_mask.expand(num_hidden_layers, -1)[:, None, :, None, None]
    return (head_mask[..., None] if is_attention_chunked else head_mask).to(model.dtype)


def _inverted_mask(model: Any, encoder_attention_mask: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    mask, dtype = encoder_attention_mask, dtype or model.dtype
    mask = mask[:, None] if mask.ndim == 3 else mask[:, None, None]
    return (1 - mask.to(dtype)) * torch.finfo(dtype).min


def _extended_mask(
    model: Any, attention_mask: Tensor, input_shape: Any, device: Any = None, dtype: Any = None
) -> Tensor:
    if attention_mask.ndim == 2 and getattr(model.config, "is_decoder", False):
        new, total = input_shape[1], attention_mask.shape[1]
        attention_mask = attention_mask[:, None] * attention_mask.new_ones(new, total).tril(total - new)
    return _inverted_mask(model, attention_mask, dtype)


def support_flags(patches: Patches) -> None:
    """`_supports_flash_attn_2` still counts, and a flag may be a property that asks a part built later."""

    def visit(cls: Any) -> None:
        for old, new in (("_supports_sdpa", "_supports_sdpa"), ("_supports_flash_attn_2", "_supports_flash_attn")):
            flag = vars(cls).get(old) if is_third_party_class(cls) else None
            if isinstance(flag, property):
                patches.set(cls, old, property(partial(_ask, flag)))
            if flag and new not in vars(cls):
                patches.set(cls, new, vars(cls)[old])

    patches.each_subclass(PreTrainedModel, visit)


def _ask(flag: property, model: Any) -> Any:
    """Old releases read the flag from the class, where a property is true."""
    try:
        return flag.__get__(model)
    except AttributeError:
        return True


def own_resizing(patches: Patches) -> None:
    """A model's own `_resize_token_embeddings` is called without `mean_resizing`."""

    def resize(own: Any, model: Any, *args: Any, mean_resizing: bool = True, **kwargs: Any) -> Any:
        return own(model, *args[: len(traits(own).parameters)], **kwargs)

    def visit(cls: type) -> None:
        own = traits(vars(cls).get("_resize_token_embeddings"))
        if own.is_third_party and not own.takes("mean_resizing"):
            patches.wrap(cls, "_resize_token_embeddings", resize)

    patches.each_subclass(PreTrainedModel, visit)


def reentrant_checkpoints(patches: Patches) -> None:
    """Gradient checkpointing of an old model is reentrant unless told otherwise."""

    def enable(original: Any, model: Any, gradient_checkpointing_kwargs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if gradient_checkpointing_kwargs is None and eras.is_old_model(type(model)):
            gradient_checkpointing_kwargs = {"use_reentrant": True}
        return original(model, gradient_checkpointing_kwargs, *args, **kwargs)

    patches.wrap(PreTrainedModel, "gradient_checkpointing_enable", enable)


def float32_modules(patches: Patches) -> None:
    """`_keep_in_fp32_modules` may name a buffer, or nothing at all."""

    def post_init(original: Any, model: Any) -> None:
        with closing(Patches()) as scope:
            if is_third_party_class(type(model)):
                scope.set(model, "_keep_in_fp32_modules", None)
            original(model)

    patches.wrap(PreTrainedModel, "post_init", post_init)
