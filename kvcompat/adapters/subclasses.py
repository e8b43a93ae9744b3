"""Call the methods of users' subclasses as the release that they were written for did."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters import conversion, upstream

Method = Callable[..., Any]


def adapt(cls: type) -> None:
    """Wrap the methods that `cls` defines with the signature of an older release."""
    for name, adapter in (("update", _old_update), ("crop", _old_crop), ("get_mask_sizes", _old_mask_sizes)):
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, adapter(method, list(inspect.signature(method).parameters.values())[1:]))
    if inspect.isfunction(method := vars(cls).get("get_max_length")):
        cls.get_max_length = conversion.resuming(method)  # type: ignore[attr-defined]


def _old_update(update: Method, parameters: list[inspect.Parameter]) -> Method:
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    open_ended = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
    if len(names) < 3 or (len(names) == 3 and open_ended):
        return update

    @wraps(update)
    def adapted(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *(kwargs.pop(name, None) for name in names[len(args) : 4])]
        passed_on = kwargs.pop("kwargs", None)  # models pass a dict up to 5.3, nothing up to 5.23, and then this
        if len(names) == 3:
            return update(self, *given[:3])
        keys, _, layer_idx, options = given[:4]
        options = dict(options if isinstance(options, dict) else passed_on or {})
        if options.get("cache_position") is None and isinstance(keys, Tensor) and keys.ndim > 1:
            start = self.kv_state.passes.start_of(layer_idx, self.get_seq_length(layer_idx))
            options["cache_position"] = start + torch.arange(keys.shape[-2], device=keys.device)
        return update(self, *given[:3], options, *given[4:], **kwargs)

    return adapted


def _old_crop(crop: Method, parameters: list[inspect.Parameter]) -> Method:
    if upstream.ZERO_CROP_EMPTIES or [each.name for each in parameters] not in (["max_length"], ["maximum_length"]):
        return crop

    @wraps(crop)
    def adapted(self: Any, *args: Any, **kwargs: Any) -> Any:
        return None if args and args[0] == 0 else crop(self, *args, **kwargs)

    return adapted


def _old_mask_sizes(method: Method, parameters: list[inspect.Parameter]) -> Method:
    if not parameters or parameters[0].name != "cache_position":
        return method

    @wraps(method)
    def adapted(self: Any, cache_position: Any, layer_idx: int = 0) -> Any:
        if not isinstance(cache_position, Tensor):
            cache_position = self.get_seq_length(layer_idx) + torch.arange(cache_position)
        return method(self, cache_position, layer_idx)

    return adapted
