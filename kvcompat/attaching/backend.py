"""The attention backend: the function that an attached model's attention modules call, and how they find it."""

from functools import cache as run_once
from typing import cast

import torch
from torch import Tensor, nn

from kvcompat.adapters import attention as interface
from kvcompat.adapters import models
from kvcompat.adapters.attention import IN_OWN_ATTENTION, Attention, AttentionCall, OwnAttention
from kvcompat.adapters.callers import ConfigView
from kvcompat.adapters.lazy import real
from kvcompat.adapters.masks import LazyMask
from kvcompat.adapters.upstream import Config
from kvcompat.attaching import masks
from kvcompat.caches.context import CURRENT
from kvcompat.caches.lazy import LazyKV
from kvcompat.kernels import dispatch, operator
from kvcompat.storage.span import SegmentedKV
from kvcompat.torch_private import is_exporting

NAME = "kvcompat"
COMPILED_NAME = "kvcompat_compiled"


@run_once
def register() -> None:
    """At the first pass, not in `attach`, because an attached model may be unpickled in another process."""
    interface.register(NAME, attention)
    interface.register(COMPILED_NAME, compiled_attention)
    masks.register()


class ConfigProxy(ConfigView):
    """The config as attention modules of one class see it. The config itself, which others may share, is untouched."""

    real: Config
    kind: type
    in_compiled: OwnAttention | None = None
    """The modules' SDPA, if compiled code is to go through `compiled_attention`."""

    def __init__(self, config: Config, kind: type) -> None:
        vars(self).update(real=config, kind=kind)

    def set_fast(self, fast: bool) -> None:
        """Compiled code cannot look anything up while it is traced, so `attach` decides for it."""
        own = OwnAttention.of(self.kind, "sdpa") if fast else None
        vars(self)["in_compiled"] = own if own and own.beyond_kernels is not None else None
        if fast:
            register()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.set_fast(self.in_compiled is not None)

    @property
    def _attn_implementation(self) -> str | None:
        if torch.compiler.is_compiling():
            name: str | None = self.real._attn_implementation
            is_ours = (
                name == "sdpa" and self.in_compiled is not None and not (torch.is_grad_enabled() or is_exporting())
            )
            return COMPILED_NAME if is_ours else name
        if (context := CURRENT.get()) is None or IN_OWN_ATTENTION.get():
            return self.real._attn_implementation  # type: ignore[no-any-return]
        if id(self) not in context.own_attention:
            if (own := models.implementation(self.real)) != context.implementation:
                return own
            context.own_attention[id(self)] = OwnAttention.of(self.kind, own)
        return NAME

    def __getattr__(self, name: str) -> object:
        if name == "real" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.real, name, value)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *args: object,
    **kwargs: object,
) -> Attention:
    """Registered with transformers' attention interface under `NAME`."""
    context, mask = CURRENT.get(), attention_mask
    assert context is not None
    own, transformed = context.own_attention[id(module.config)], context.transformed
    if type(mask) is LazyMask and type(key) is type(value) is Tensor and transformed is None and not args:
        # The common case, as in the last line but with fewer calls.
        extras, shape, scale = own.beyond_kernels, key.shape, kwargs.get("scaling")
        fits = extras is not None and not kwargs.get("dropout") and isinstance(scale, float)
        for name in kwargs.keys() & (extras or ()):
            fits &= kwargs[name] is None or kwargs[name] is False
        if fits and own.implementation == "sdpa" and shape[:3] == (query.shape[0], value.shape[1], mask.slots):
            return dispatch.attend(query, SegmentedKV((), key, value), mask.batch, scale, mask.window), None  # type: ignore[arg-type]
    call = AttentionCall(module, own, query, mask, args, kwargs, context.batch_of)
    if type(key) is LazyKV or type(value) is LazyKV:  # type: ignore[comparison-overlap]
        view = key.source if type(key) is type(value) and value.is_values and not key.is_values else None
        if view is not None and view is value.source and view is not transformed:
            return view.attend(call)
        key, value = real((key, value))
    if context.transformed is not None:
        return context.transformed.attend_transformed(call, key, value)
    return call.over_dense(key, value)


def compiled_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *args: object,
    **kwargs: object,
) -> Attention:
    """Registered under `COMPILED_NAME`. One token under a mask, as in a static cache, reads only the live slots."""
    own, mask, scale = cast(ConfigProxy, module.config).in_compiled, attention_mask, kwargs.get("scaling")
    assert own is not None and own.beyond_kernels is not None
    is_plain = not args and not kwargs.get("dropout") and query.ndim == 4 and query.shape[2] == 1
    is_plain = is_plain and key.shape[:3] == (query.shape[0], *value.shape[1:3]) and key.dtype == query.dtype
    for name, each in kwargs.items():
        is_plain = is_plain and (name not in own.beyond_kernels or each is None or each is False)
    if is_plain and isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape[1:] == (1, 1, key.shape[2]):
        scale = query.shape[3] ** -0.5 if scale is None else scale
        return operator.attend_compiled(query, key, value, mask, cast(float, scale)), None
    return own.function(module, query, key, value, mask, *args, **kwargs)
