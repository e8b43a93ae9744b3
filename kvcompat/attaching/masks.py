"""Stand between a model and its mask builder, to learn what kind of mask it wants, and to spare it a causal one."""

from collections.abc import Callable
from functools import partial, wraps
from typing import NoReturn

import torch
from torch import Tensor

from kvcompat.adapters import attention, masks, plan
from kvcompat.adapters.masks import LazyMask
from kvcompat.adapters.upstream import Inputs, Model
from kvcompat.caches.context import CURRENT, ForwardContext
from kvcompat.kernels.operator import CannotCapture

_WRAPPED = "kvcompat_wraps"


def register() -> None:
    """From 4.53 the builders are in one table for all models. Outside an attached pass ours only pass the call on."""
    table = masks.builders()
    for name in list(table or ()):
        if attention.is_supported(name) and not hasattr(table[name], _WRAPPED):
            table[name] = _wrapped(name, table[name])


def _wrapped(name: str, builder: Callable[..., object]) -> Callable[..., object]:
    @wraps(builder)
    def build(*args: object, **arguments: object) -> object:
        if torch.compiler.is_compiling() or args or (context := CURRENT.get()) is None:
            return builder(*args, **arguments)
        return _build(context, name, builder, arguments)

    setattr(build, _WRAPPED, builder)
    return build


def _build(context: ForwardContext, name: str, builder: Callable[..., object], arguments: Inputs) -> object:
    padding = arguments.get("attention_mask")
    if type(padding) is LazyMask:  # a multimodal model has built it for its language model
        return padding
    window, slots = masks.causal_window(arguments.get("mask_function")), arguments["kv_length"]
    if context.captured is not None:
        is_causal = window is not None and padding is None and name == context.implementation
        return LazyMask(context.captured, 1, slots, window or None, _refuse) if is_causal else _refuse()
    columns, stop = masks.query_columns(arguments), slots + arguments.get("kv_offset", 0)
    if window is None or columns is None:
        mask, (first, tokens) = builder(**arguments), columns or (0, 2)
        # A decoder builds its cross-attention's mask after its causal one, even if there is no encoder.
        is_cross = None in context.lookahead and masks.is_bidirectional(arguments.get("mask_function"))
        if tokens > 1 and not context.signature.prefix and not is_cross:
            context.lookahead.append(masks.lookahead(mask, tokens, slots - stop + first + tokens))
        return mask
    context.lookahead.append(None)
    tokens, covers = columns[1], padding is None or padding.shape[1:] == (stop,)
    if name == context.implementation and context.has_lazy_masks and covers and sum(columns) == stop:
        batch = context.batch_of(padding, arguments["batch_size"], stop)
        if tokens < stop or batch.is_padded or window or name != "sdpa":  # or else the model needs no mask
            build = partial(builder, **arguments | {"allow_is_causal_skip": False})
            return LazyMask(batch, tokens, slots, window or None, build)
    return builder(**arguments)


def _refuse() -> NoReturn:
    raise CannotCapture("the model needs its mask as a tensor")


def old_builder(model: Model, builder: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Up to 4.52 each decoder has a builder of its own, which is `builder`."""
    if torch.compiler.is_compiling() or (context := CURRENT.get()) is None or context.signature.prefix:
        return builder(model, *args, **kwargs)
    is_plain = len(args) == 5 and masks.is_plain_old_builder(builder) and not plan.has_local_attention(model.config)
    if context.captured is not None:
        return LazyMask(context.captured, 1, context.seen + 1, None, _refuse) if is_plain else _refuse()
    if is_plain:
        padding, states, positions = args[:3]
        assert isinstance(states, Tensor) and isinstance(positions, Tensor)
        rows, tokens, _ = states.shape
        columns, stop = masks.query_columns({"cache_position": positions}), context.seen + tokens
        covers = padding is None or (isinstance(padding, Tensor) and padding.shape[1:] == (stop,))
        if covers and columns == (context.seen, tokens):
            context.lookahead.append(None)
            if context.has_lazy_masks and context.implementation == "sdpa":
                batch = context.batch_of(padding, rows, stop)  # type: ignore[arg-type]
                if tokens < stop or batch.is_padded:
                    return LazyMask(batch, tokens, stop, None, partial(masks.causal_bias, batch, tokens, states.dtype))
            return builder(model, *args, **kwargs)
    mask, tokens = builder(model, *args, **kwargs), context.tokens.shape[1]
    if tokens > 1:
        is_causal = mask is None or getattr(mask, "ndim", 0) == 2 or type(mask) is LazyMask
        context.lookahead.append(None if is_causal else masks.lookahead(mask, tokens, context.seen + tokens))
    return mask
