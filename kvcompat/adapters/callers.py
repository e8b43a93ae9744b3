"""What a model that is not attached does not tell its cache, read from the call stack.

No release says whether an update comes from a model, or which mask that model will apply. A model is recognised by its
modules, never by the name of a file or function. Nothing here runs inside a compiled graph.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PretrainedConfig

from kvcompat import torch_private
from kvcompat.adapters.upstream import Config

_DEPTH = 48
_MODULE_CALL = torch.nn.Module.__call__.__code__


class Caller(NamedTuple):
    """The model that is calling `update`, and the attention that it will apply."""

    config: Config
    mask_columns: int | None
    """How many columns its mask has: 0 if it has none, and None if that cannot be told."""
    left_padding: Tensor | None
    """For each row, how many columns the mask of a first step hides from the start; None if that cannot be told."""
    has_position_bias: bool
    """Whether it adds a bias for each column to its scores, as ALiBi and T5 do."""
    alibi_columns: int
    """BLOOM's ALiBi may span a static cache's allocation."""


def calling_model(first_step: bool = False) -> Caller | None:
    """None if no module of a transformers model is running."""
    inner: list[FrameType] = []
    frame, config, modules = sys._getframe(1), None, 0
    for _ in range(_DEPTH):
        # Reading a frame's locals keeps them alive, so only frames inside a module's call are read.
        if frame.f_code is _MODULE_CALL:
            modules += 1
            if isinstance(config := getattr(frame.f_locals["self"], "config", None), PretrainedConfig | ConfigView):
                break
        elif not modules:
            inner.append(frame)
        if frame.f_back is None:
            return None
        frame = frame.f_back
    else:
        return None
    names: dict[str, Any] = {}
    for each in reversed(inner):
        if wanted := _WANTED.intersection(each.f_code.co_varnames):
            names |= {name: each.f_locals[name] for name in wanted if name in each.f_locals}
    mask, alibi = names.get("attention_mask", ()), names.get("alibi")
    columns = 0 if mask is None else mask.shape[3] if isinstance(mask, Tensor) and mask.ndim == 4 else None
    biased = alibi is not None or "position_bias" in names
    padding = _left_padding(mask) if first_step else None
    return Caller(config, columns, padding, biased, alibi.shape[-1] if isinstance(alibi, Tensor) else 0)


_WANTED = frozenset({"attention_mask", "alibi", "position_bias"})


class ConfigView:
    """The base of objects that stand for a config in a module."""


def _left_padding(mask: object) -> Tensor | None:
    if mask is None:
        return torch.zeros(1, dtype=torch.long)
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        return None
    if mask.ndim == 2:
        visible = mask != 0
    else:  # a real token sees itself
        own = mask[:, 0].diagonal(dim1=1, dim2=2)
        visible = own if own.dtype == torch.bool else own > torch.finfo(own.dtype).min / 2
    return (visible.cumsum(1) == 0).sum(1)


def _nearest(*names: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(16):
        if frame is None or frame.f_code.co_name in names:
            return frame
        frame = frame.f_back
    return None


def alibi_columns() -> int:
    """How many columns the ALiBi has in the `forward` that is building a mask, or 0."""
    frame = _nearest("forward")
    alibi = frame.f_locals.get("alibi") if frame is not None and "alibi" in frame.f_code.co_varnames else None
    return alibi.shape[-1] if isinstance(alibi, Tensor) else 0


def batch_of_module() -> Tensor | None:
    """The hidden states of the module that is running, which reads a recurrent state before it writes one."""
    frame = _nearest("forward", "torch_forward", "cuda_kernels_forward")
    return None if frame is None else frame.f_locals.get("hidden_states")


def model_preparing_a_step() -> Any:
    """The model for whose next forward pass `generate` is preparing the inputs; None if it is not doing that."""
    frame = _nearest("forward", "prepare_inputs_for_generation")
    return None if frame is None or frame.f_code.co_name == "forward" else frame.f_locals.get("self")


def runs_compiled(model: Any) -> bool:
    """`generate` keeps what it has compiled by itself in `_compiled_call`."""
    return torch_private.is_compiled(model) or getattr(model, "_compiled_call", None) is not None


def is_draft_check() -> bool:
    """Whether our caller was called from a generator expression in assisted decoding."""
    frame: Any = sys._getframe(2)
    return bool(frame.f_code.co_name == "<genexpr>" and frame.f_back.f_code.co_name == "_assisted_decoding")


def copy_for_a_model() -> Any:
    """The new cache of transformers' `from_legacy_cache`, if a model has called that and it is what called us."""
    frame: Any = sys._getframe(3)
    converts = frame.f_code.co_name == "from_legacy_cache" and frame.f_globals["__name__"] == "transformers.cache_utils"
    in_model = converts and isinstance(frame.f_back.f_locals.get("self"), torch.nn.Module)
    return frame.f_locals["cache"] if in_model else None


def first_step_of_generate() -> tuple[Any, Any]:
    """The `cache_position` and the mask of the `prepare_inputs_for_generation` that called us, if that is what did."""
    frame = sys._getframe(2)
    names = frame.f_locals if frame.f_code.co_name == "prepare_inputs_for_generation" else {}
    return names.get("cache_position"), names.get("attention_mask")
