"""The masks that models build: recognising a plain causal one, and putting off building it."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters.lazy import LazyTensor
from kvcompat.storage.batch import Batch

OLD_BUILDER = "_update_causal_mask"
"""Up to 4.52, the method by which a decoder builds its mask."""
_OLD_PARAMETERS = ["self", "attention_mask", "input_tensor", "cache_position", "past_key_values", "output_attentions"]


class LazyMask(LazyTensor):
    """A causal mask that has not been built. The attention backend reads its fields; any other use builds it."""

    def __init__(self, batch: Batch, tokens: int, slots: int, window: int | None, build: Callable[[], Any]) -> None:
        self.batch, self.slots, self.window, self._build = batch, slots, window, build
        self.shape, self._built = torch.Size((len(batch.starts), 1, tokens, slots)), None

    def real(self) -> Any:
        if self._built is None:
            self._built = self._build()
        return self._built


def lowest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min


def bias_of(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean or additive mask as an additive one."""
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.full((), lowest(dtype), dtype=dtype, device=mask.device))


def causal_bias(batch: Batch, tokens: int, dtype: torch.dtype) -> Tensor:
    """The additive mask that a decoder builds up to 4.52."""
    return bias_of(batch.visible(torch.arange(batch.length, device=batch.device)[None, None], tokens), dtype)


def builders() -> Any:
    """From 4.53, the table of the functions that build a mask for each implementation of attention."""
    return getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", None)


@cache
def _sliding_code() -> tuple[Any, Any]:
    function = sys.modules["transformers.masking_utils"].sliding_window_causal_mask_function(1)
    return function.__code__, function.__closure__[0].cell_contents[0].__code__


def causal_window(mask_function: Any) -> int | None:
    """The sliding window of a causal mask function, 0 if it has none, and None for any other function."""
    causal = sys.modules["transformers.masking_utils"].causal_mask_function
    if mask_function is causal:
        return 0
    both, overlay = _sliding_code()
    parts: Any = mask_function.__closure__[0].cell_contents if getattr(mask_function, "__code__", None) is both else ()
    if len(parts) == 2 and getattr(parts[0], "__code__", None) is overlay and parts[1] is causal:
        return int(parts[0].__closure__[0].cell_contents)
    return None


def is_bidirectional(mask_function: object) -> bool:
    """Whether it is the function that hides nothing, as for an encoder or for cross-attention."""
    return mask_function is getattr(sys.modules["transformers.masking_utils"], "bidirectional_mask_function", ...)


def query_columns(arguments: dict[str, Any]) -> tuple[int, int] | None:
    """The first column of the queries that a builder is asked about, and their number; None if that is unclear."""
    if (positions := arguments.get("cache_position")) is not None:  # up to 5.3
        first, last = positions[[0, -1]].tolist()
        return (first, len(positions)) if last - first + 1 == len(positions) else None
    first = arguments.get("q_offset")
    return (first, arguments["q_length"]) if type(first) is int else None


@cache
def is_plain_old_builder(method: Callable[..., Any]) -> bool:
    """Whether a decoder's `OLD_BUILDER` is that of Llama and its kin."""
    plain = inspect.unwrap(method)
    return plain.__module__.startswith("transformers.") and list(inspect.signature(plain).parameters) == _OLD_PARAMETERS


def lookahead(mask: object, tokens: int, slots: int) -> tuple[int, int] | None:
    """The range of a step's `tokens` in which some attend to later ones; None if the step is causal.

    The step's own columns are the last of the mask's first `slots`. A mask that cannot be read counts as not causal.
    """
    if (
        not isinstance(mask, Tensor)
        or mask.ndim != 4
        or mask.shape[2] != tokens
        or not tokens <= slots <= mask.shape[3]
    ):
        return 0, tokens
    own = mask[..., slots - tokens : slots]
    visible = own if own.dtype == torch.bool else own > lowest(own.dtype) / 2
    real = visible[:, :, -1] | (visible.diagonal(dim1=2, dim2=3) & ~visible.all(3))  # padding sees nothing, or all
    ahead = (visible & real[..., None]).flatten(0, 1).any(0).triu(1)
    return (int(ahead.any(1).nonzero()[0]), int(ahead.any(0).nonzero()[-1]) + 1) if ahead.any() else None
