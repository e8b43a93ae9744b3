"""The attention backend: the function that an attached model's attention modules call, and how they find it."""

import torch
from torch import Tensor, nn

from kvcompat.adapters import models
from kvcompat.adapters.attention import IN_OWN_ATTENTION, Attention, AttentionCall, OwnAttention
from kvcompat.adapters.callers import ConfigView
from kvcompat.adapters.lazy import real
from kvcompat.adapters.masks import LazyMask
from kvcompat.adapters.upstream import Config
from kvcompat.caches.context import CURRENT
from kvcompat.caches.lazy import LazyKV
from kvcompat.kernels import dispatch
from kvcompat.storage.span import SegmentedKV

NAME = "kvcompat"


class ConfigProxy(ConfigView):
    """The config as attention modules of one class see it. The config itself, which others may share, is untouched."""

    real: Config
    kind: type

    def __init__(self, config: Config, kind: type) -> None:
        vars(self).update(real=config, kind=kind)

    @property
    def _attn_implementation(self) -> str | None:
        if torch.compiler.is_compiling() or (context := CURRENT.get()) is None or IN_OWN_ATTENTION.get():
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
        fits = (
            extras is not None and extras.isdisjoint(kwargs) and not kwargs.get("dropout") and isinstance(scale, float)
        )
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
