"""What a model does not tell its cache, read from the call stack.

No release says whether an update comes from a model, which mask that model will apply, or whether a mask is built for
a compiled step. Nothing here runs inside a compiled graph.
"""

import sys
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor


def model_frame() -> FrameType | None:
    """The frame of the modelling file that called `update`, or None if something else did."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if frame.f_code.co_name != "update" and not module.startswith("kvcompat."):
            return frame if "modeling" in module else None
        frame = frame.f_back
    return None


def copy_for_a_model() -> Any:
    """The new cache of transformers' `from_legacy_cache`, if a model has called that and it is what called us."""
    frame: Any = sys._getframe(3)
    converts = frame.f_code.co_name == "from_legacy_cache" and frame.f_globals["__name__"] == "transformers.cache_utils"
    return frame.f_locals["cache"] if converts and "modeling" in frame.f_back.f_globals["__name__"] else None


def first_step_of_generate() -> tuple[Any, Any]:
    """The `cache_position` and the mask of the `prepare_inputs_for_generation` that called us, if that is what did."""
    frame = sys._getframe(2)
    names = frame.f_locals if frame.f_code.co_name == "prepare_inputs_for_generation" else {}
    return names.get("cache_position"), names.get("attention_mask")


def hidden_states() -> Any:
    frame = model_frame()
    return None if frame is None else frame.f_locals.get("hidden_states")


def calling_config(frame: FrameType) -> Any:
    return getattr(frame.f_locals.get("self"), "config", None)


def left_padding(frame: FrameType) -> Tensor | None:
    """For each row, how many columns the calling attention's mask hides from the start; None if there is no mask."""
    mask = frame.f_locals.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        return None
    if mask.ndim == 2:
        visible = mask != 0
    else:
        # A real token sees itself. In the first step, where this is asked, that is the diagonal.
        own = mask[:, 0].diagonal(dim1=1, dim2=2)
        visible = own if own.dtype == torch.bool else own > torch.finfo(own.dtype).min / 2
    return (visible.cumsum(1) == 0).sum(1)


def mask_columns(frame: FrameType) -> int | None:
    """How many columns the calling attention's mask has: 0 if it was given none, and None if we cannot tell."""
    mask = frame.f_locals.get("attention_mask", ())
    return 0 if mask is None else mask.shape[3] if isinstance(mask, Tensor) and mask.ndim == 4 else None


def alibi_columns() -> int:
    """How many columns the ALiBi of the nearest `forward` has, or 0. BLOOM's may span a static cache's allocation."""
    frame = _nearest("forward")
    alibi = frame.f_locals.get("alibi") if frame is not None and "alibi" in frame.f_code.co_varnames else None
    return alibi.shape[-1] if isinstance(alibi, Tensor) else 0


def _nearest(*names: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(16):
        if frame is None or frame.f_code.co_name in names:
            return frame
        frame = frame.f_back
    return None


def has_position_bias(frame: FrameType) -> bool:
    """Whether the calling attention adds a bias for each column to its scores, as ALiBi and T5 do."""
    names = frame.f_locals
    return names.get("alibi") is not None or "position_bias" in names


def step_in_preparation() -> Literal["compiled", "eager"] | None:
    """How the forward pass will run for which `generate` is preparing the inputs; None if it is not doing that."""
    frame = _nearest("forward", "prepare_inputs_for_generation")
    if frame is None or frame.f_code.co_name == "forward" or "self" not in frame.f_locals:
        return None
    return "compiled" if _is_compiled(frame.f_locals["self"]) else "eager"


def _is_compiled(model: Any) -> bool:
    forward = model.forward
    while not hasattr(forward, "_torchdynamo_orig_callable") and hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    whole = getattr(model, "_compiled_call_impl", None) or getattr(model, "_compiled_call", None)
    return hasattr(forward, "_torchdynamo_orig_callable") or whole is not None
