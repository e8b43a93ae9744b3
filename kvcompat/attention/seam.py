"""The function that an attached model's attention modules call, and the config through which they find it."""

from typing import Any

import torch
from torch import Tensor, nn

from kvcompat.adapters import models
from kvcompat.attention import kernel
from kvcompat.attention.deferred import Context, Deferred
from kvcompat.attention.masks import Mask
from kvcompat.attention.step import LOCAL, Step
from kvcompat.storage.base import Pair
from kvcompat.storage.growing import Growing
from kvcompat.storage.segment import Segment

NAME = "kvcompat"
IMPLEMENTATIONS = ("sdpa", "eager")
"""Those whose masks are tensors that the seam can read."""


class SeamConfig:
    """An attention module's view of the model's config. The config itself, which others may share, is untouched."""

    def __init__(self, real: Any) -> None:
        vars(self)["real"] = real

    @property
    def _attn_implementation(self) -> Any:
        own = self.real._attn_implementation
        if torch.compiler.is_compiling():
            return own
        step = LOCAL.step
        return NAME if step is not None and step.seam and (own == "sdpa" or step.needs_seam) else own

    def __getattr__(self, name: str) -> Any:
        if name == "real" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)


class Call:
    """One call of the attention interface."""

    def __init__(self, step: Step, module: nn.Module, query: Tensor, mask: Any, args: Any, kwargs: Any) -> None:
        self.step, self.module, self.query, self.mask = step, module, query, mask
        self._args, self._kwargs = args, kwargs
        self._own = models.own_attention(module, module.config.real._attn_implementation or "eager")  # type: ignore[union-attr]
        scale = kwargs.get("scaling")
        self.scale: float = query.shape[3] ** -0.5 if scale is None else scale

    @property
    def plain(self) -> bool:
        """Whether the model's own attention is a softmax of scaled, masked products, and nothing more."""
        extras, kwargs = models.extras_of(self._own), self._kwargs
        if extras is None or self._args or kwargs.get("dropout"):
            return False
        return all(kwargs[name] is None or kwargs[name] is False for name in extras.intersection(kwargs))

    @property
    def has_column_bias(self) -> bool:
        return self._kwargs.get("position_bias") is not None

    def own(self, keys: Tensor, values: Tensor, mask: Any) -> Any:
        return self._own(self.module, self.query, keys, values, mask, *self._args, **self._kwargs)

    def over(self, segments: list[Segment], mask: Mask | None) -> Any:
        """Attend to segments, by the fast path if it applies, and else by the model's own attention."""
        if mask is None and self.query.shape[2] > 1:  # a whole prompt: only the model knows whether it is causal
            return self.own(*kernel.joined(self.query, segments, None))
        if not self.plain:
            keys, values, bias = kernel.joined(self.query, segments, mask)
            if bias is None and self.query.shape[2] > 1:  # no mask would mean a causal one
                bias = keys.new_zeros(1, 1, self.query.shape[2], keys.shape[2])
            return self.own(keys, values, bias)
        return kernel.attend(self.query, segments, mask, self.scale).transpose(1, 2).contiguous(), None

    def mask_for(self, store: Growing) -> Mask | None:
        mask = self.step.mask(self.mask)
        return mask if mask is None or store.shift is None else mask.shifted(store.shift, store.seen)

    def readable_mask(self, columns: int) -> bool:
        mask = self.mask
        return mask is None or (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[3] >= columns)


def attention(
    module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    step = LOCAL.step
    assert step is not None
    call = Call(step, module, query, attention_mask, args, kwargs)
    if type(key) is Deferred or type(value) is Deferred:
        whole = type(key) is type(value) and (key.context, key.side) == (value.context, 0)
        if whole and key.context is not step.reworked:
            return key.context.attend(call)
        key, value = (each.real() if type(each) is Deferred else each for each in (key, value))
    if step.reworked is not None:
        return step.reworked.attend_reworked(call, key, value)
    whole_prompt = attention_mask is None and query.shape[2] > 1
    odd = query.ndim != 4 or key.ndim != 4 or len(key) != len(query) or key.shape[1] != value.shape[1]
    if whole_prompt or odd or not call.plain or not call.readable_mask(key.shape[2]) or not key.shape[2]:
        return call.own(key, value, attention_mask)
    return call.over([Segment(key, value, 0, key.shape[2])], step.mask(attention_mask))


class Lossless(Context):
    """A layer that holds every column from `first` on, in two segments."""

    def __init__(self, store: Growing, first: int) -> None:
        self.store, self.segments = store, store.segments(first)
        self._tensors: Pair | None = None

    def tensors(self) -> Pair:
        if self._tensors is None:
            self._tensors = self.store.joined(self.segments)
        return self._tensors

    def attend(self, call: Call) -> Any:
        columns = self.segments[-1].stop
        if not call.plain or not call.readable_mask(columns):
            return call.own(*self.tensors(), call.mask)
        return call.over(self.segments, call.mask_for(self.store))
