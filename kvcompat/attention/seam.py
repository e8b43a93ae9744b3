"""The function that an attached model's attention modules call, and the config through which they find it."""

from typing import Any

import torch
from torch import Tensor, nn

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
        if torch.compiler.is_compiling() or (step := LOCAL.step) is None or not step.seam:
            return self.real._attn_implementation
        own = step.implementation(self.real)
        return NAME if own == "sdpa" or step.needs_seam else own

    def __getattr__(self, name: str) -> Any:
        if name == "real" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)


class Call:
    """One call of the attention interface."""

    def __init__(self, step: Step, module: Any, query: Tensor, mask: Any, args: Any, kwargs: Any) -> None:
        self.step, self.module, self.query, self.mask = step, module, query, mask
        self._args, self._kwargs = args, kwargs
        self._own, extras = step.own_attention(module)
        scale = kwargs.get("scaling")
        self.scale: float = query.shape[3] ** -0.5 if scale is None else scale
        self.plain = extras is not None and not args and not kwargs.get("dropout")
        """Whether the model's own attention is a softmax of scaled, masked products, and nothing more."""
        if extras is not None and not extras.isdisjoint(kwargs):
            self.plain &= all(kwargs[name] is None or kwargs[name] is False for name in extras.intersection(kwargs))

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
        return _as_the_model_expects(kernel.attend(self.query, segments, mask, self.scale))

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
    shape = key.shape
    odd = query.ndim != 4 or len(shape) != 4 or shape[0] != query.shape[0] or shape[1] != value.shape[1]
    whole_prompt = attention_mask is None and query.shape[2] > 1
    if odd or whole_prompt or not call.plain or not call.readable_mask(shape[2]) or not shape[2]:
        return call.own(key, value, attention_mask)
    return _as_the_model_expects(kernel.whole(query, key, value, step.mask(attention_mask), call.scale))


def _as_the_model_expects(output: Tensor) -> tuple[Tensor, None]:
    return output.transpose(1, 2).contiguous(), None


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
