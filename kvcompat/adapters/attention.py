"""transformers' attention interface: which modules use it, what they would call, and one call of it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import modeling_utils

from kvcompat.adapters import masks
from kvcompat.adapters.lazy import real
from kvcompat.adapters.masks import LazyMask
from kvcompat.adapters.upstream import Inputs
from kvcompat.kernels import dispatch
from kvcompat.storage.batch import Batch
from kvcompat.storage.span import SegmentedKV

Attention = tuple[Tensor, Tensor | None]
"""The output, (rows, tokens, heads, head_dim), and the weights if the model's own attention gives them."""

# Arguments of the attention interface that change the result.
_BEYOND_SDPA = frozenset({"softcap", "s_aux", "head_mask", "position_bias", "output_attentions"})
_IN_KERNELS = frozenset({"softcap", "s_aux"})
_PLAIN = frozenset({"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"})
_PLAIN |= {"sliding_window"}

IN_OWN_ATTENTION: ContextVar[bool] = ContextVar("in_own_attention", default=False)
"""While the model's own attention function runs, its module's config must name that function."""


def register(name: str, function: Callable[..., Any]) -> None:
    functions = modeling_utils.ALL_ATTENTION_FUNCTIONS
    if hasattr(functions, "register"):  # reaches the models that keep a table of their own
        functions.register(name, function)
    else:
        functions[name] = function


def registered(implementation: str) -> Callable[..., Any] | None:
    return modeling_utils.ALL_ATTENTION_FUNCTIONS.get(implementation)  # type: ignore[no-any-return]


def is_flash(implementation: str) -> bool:
    return "flash" in implementation and "paged" not in implementation


def is_supported(implementation: str) -> bool:
    """Whether the attention backend can read the masks of this implementation."""
    return implementation in ("sdpa", "eager", "flex_attention") or is_flash(implementation)


@cache
def _forward_of(kind: Any) -> Any:
    return inspect.unwrap(kind.forward)


def uses_interface(module: Any) -> bool:
    code = getattr(_forward_of(type(module)), "__code__", None)  # type: ignore[arg-type]
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "config" in vars(module)


class OwnAttention(NamedTuple):
    """The function that an attention module calls when nothing is attached."""

    implementation: str
    function: Callable[..., Attention]
    beyond_kernels: frozenset[str] | None
    """The arguments that make it more than our kernels compute. None if it is not one of transformers' fused ones."""

    @classmethod
    def of(cls, kind: type, implementation: str) -> "OwnAttention":
        forward = _forward_of(kind)
        if implementation != "eager":
            function = forward.__globals__["ALL_ATTENTION_FUNCTIONS"][implementation]
            return cls(implementation, function, _beyond_kernels(function))
        name = next(name for name in forward.__code__.co_names if "eager_attention" in name)
        return cls(implementation, forward.__globals__[name], None)


@cache
def _beyond_kernels(function: Callable[..., Any]) -> frozenset[str] | None:
    home = getattr(function, "__globals__", {}).get("__name__", "").removeprefix("transformers.integrations.")
    if home not in ("sdpa_attention", "flash_attention", "flex_attention"):
        return None
    extras = _BEYOND_SDPA | (frozenset(inspect.signature(function).parameters) - _PLAIN)
    return extras if home == "sdpa_attention" else extras - _IN_KERNELS


class CausalMask(NamedTuple):
    """A mask that hides padding, later tokens and those outside a sliding window, and nothing else."""

    batch: Batch
    window: int | None


class AttentionCall:
    """One call of the attention interface, but for its keys and values."""

    def __init__(
        self,
        module: torch.nn.Module,
        own: OwnAttention,
        query: Tensor,
        mask: object,
        args: tuple[object, ...],
        kwargs: Inputs,
        batch_of: Callable[[Tensor | None, int, int], Batch],
    ) -> None:
        """`batch_of` reads a mask for one query, or a padding mask, as the last columns of (rows, length)."""
        self.module, self.own, self.query, self.mask = module, own, query, mask
        self._args, self._kwargs, self._batch_of = args, kwargs, batch_of
        scale, extras = kwargs.get("scaling"), own.beyond_kernels
        self.scale: float = query.shape[-1] ** -0.5 if scale is None else scale
        self.fits_kernels = extras is not None and not args and not kwargs.get("dropout") and query.ndim == 4
        """Whether our kernels compute what the model's own attention would."""
        for name in kwargs.keys() & (extras or ()):
            self.fits_kernels &= kwargs[name] is None or kwargs[name] is False

    @property
    def has_column_bias(self) -> bool:
        return self._kwargs.get("position_bias") is not None

    @property
    def softcap_and_sinks(self) -> tuple[float | None, Tensor | None]:
        return self._kwargs.get("softcap"), self._kwargs.get("s_aux")

    def causal_mask(self, length: int) -> CausalMask | None:
        """The call's mask, for keys that end at the column `length`, if it is known to be of that kind."""
        mask, (rows, _, tokens, _) = self.mask, self.query.shape
        if type(mask) is LazyMask:
            # Flash attention takes its window from this argument, whatever the mask is.
            window = self._kwargs.get("sliding_window") if "flash" in self.own.implementation else mask.window
            return CausalMask(mask.batch, window) if mask.batch.length == length else None
        if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):
            is_causal = self._kwargs.get("is_causal")
            is_causal = getattr(self.module, "is_causal", True) if is_causal is None else is_causal
            if is_flash(self.own.implementation) and is_causal:
                return CausalMask(self._batch_of(mask, rows, length), self._kwargs.get("sliding_window"))
            whole = mask is None and (tokens == 1 or (is_causal and tokens == length))
            return CausalMask(self._batch_of(None, rows, length), None) if whole else None
        # Elsewhere than on a CPU, reading a mask would make the host wait for the device.
        if isinstance(mask, Tensor) and mask.is_cpu and mask.shape[1:3] == (1, 1) and mask.dtype == torch.bool:
            return CausalMask(self._batch_of(mask, rows, length), None) if mask.shape[3] <= length else None
        return None

    def tensor_mask(self, columns: int) -> Tensor | None:
        """The call's mask, if it is a tensor of four axes with at least that many columns."""
        mask = real(self.mask)
        return mask[..., :columns] if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[3] >= columns else None

    def in_kernel(self, kv: SegmentedKV, causal: CausalMask) -> Attention:
        extras = self._kwargs.get("softcap"), self._kwargs.get("s_aux")
        return dispatch.attend(self.query, kv, causal.batch, self.scale, causal.window, *extras), None

    def over_dense(self, keys: Tensor, values: Tensor) -> Attention:
        """Attention over ordinary tensors, under the call's own mask."""
        query, slots = self.query, keys.shape[-2]
        usual = keys.ndim == 4 and len(keys) == len(query) and keys.shape[1] == values.shape[1] and slots > 0
        if not (self.fits_kernels and usual) or is_flash(self.own.implementation):
            return self.in_own(keys, values, real(self.mask))
        mask = self.mask
        if mask is not None or query.shape[2] == 1:  # only the model knows whether a whole prompt is causal
            length = mask.batch.length if type(mask) is LazyMask and mask.slots == slots else slots
            if (causal := self.causal_mask(length)) is not None:
                return self.in_kernel(SegmentedKV((), keys, values), causal)
            if (tensor := self.tensor_mask(slots)) is not None:
                return self.under(keys, values, tensor)
        return self.in_own(keys, values, real(mask))

    def under(self, keys: Tensor, values: Tensor, mask: Tensor) -> Attention:
        """Attention under a boolean or additive mask of ours, in place of the call's."""
        if self.fits_kernels and all(self._kwargs.get(name) is None for name in _IN_KERNELS):
            return dispatch.attend_masked(self.query, keys, values, mask, self.scale), None
        takes_tensors = self.own.implementation in ("sdpa", "eager")
        own = self.own if takes_tensors else OwnAttention.of(type(self.module), "eager")
        return self.in_own(keys, values, masks.bias_of(mask, self.query.dtype), own)

    def in_own(self, keys: Tensor, values: Tensor, mask: object, own: OwnAttention | None = None) -> Attention:
        with _own_attention():
            return (own or self.own).function(self.module, self.query, keys, values, mask, *self._args, **self._kwargs)


@contextmanager
def _own_attention() -> Iterator[None]:
    token = IN_OWN_ATTENTION.set(True)
    try:
        yield
    finally:
        IN_OWN_ATTENTION.reset(token)
