"""The arguments that the constructors of transformers' caches have taken, in terms of ours."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from kvcompat.errors import CacheError

F = TypeVar("F", bound=Callable[..., None])
Arguments = dict[str, Any]

_QUANTIZED = ("nbits", "q_group_size", "residual_length", "config")
_STOCK_QUANTIZED = ("backend", "config", "nbits", "axis_key", "axis_value", "q_group_size", "residual_length")
_BACKENDS = ("quanto", "hqq", "fp8")
_STATIC = ("config", "max_batch_size", "max_cache_len", "offloading", "offload_only_non_sliding")
_OLD_STATIC = ("config", "max_batch_size", "max_cache_len", "device", "dtype", "layer_device_map")
_NEW_STATIC = ("config", "max_cache_len", "offloading", "offload_only_non_sliding")
# A layer takes these from its first tensors, and the layout of quantised ones is always KIVI's.
_UNUSED = {
    "device",
    "dtype",
    "layer_device_map",
    "tp_size",
    "offload_device",
    "axis_key",
    "axis_value",
    "compute_dtype",
}


def also_takes(translate: Callable[[tuple[Any, ...], Arguments], Arguments]) -> Callable[[F], F]:
    """Decorate an `__init__`, which keeps its signature for `help` and editors."""

    def decorate(init: F) -> F:
        @wraps(init)
        def translating(self: object, *args: Any, **named: Any) -> None:
            init(self, **translate(args, named))

        return cast(F, translating)

    return decorate


def _named(order: tuple[str, ...], args: tuple[Any, ...], named: Arguments) -> Arguments:
    if len(args) > len(order) or named.keys() & order[: len(args)]:
        raise CacheError(f"the arguments by position are {', '.join(order)}; give each at most once")
    return dict(zip(order, args, strict=False)) | named


def _ours(kind: str, given: Arguments, known: tuple[str, ...]) -> Arguments:
    if unknown := given.keys() - {*known, *_UNUSED}:
        raise CacheError(f"{kind} has no argument {min(unknown)}; it takes {', '.join(known)}")
    return {name: given[name] for name in known if given.get(name) is not None}


def quantized_arguments(args: tuple[Any, ...], named: Arguments) -> Arguments:
    first = args[0] if args else None
    order = _STOCK_QUANTIZED if isinstance(first, str) else ("cache_config",) if hasattr(first, "nbits") else _QUANTIZED
    given = _named(order, args, named)
    if (old := given.pop("cache_config", None)) is not None:
        given = (old if isinstance(old, dict) else vars(old)) | given
    given.pop("cache_implementation", None)
    if (backend := str(given.pop("backend", "quanto")).lower()) not in _BACKENDS:
        raise CacheError(f"unknown quantization backend {backend!r}; use one of {', '.join(_BACKENDS)}, or none")
    return ({"nbits": 8} if backend == "fp8" else {}) | _ours("QuantizedCache", given, _QUANTIZED)


def static_arguments(args: tuple[Any, ...], named: Arguments) -> Arguments:
    """Up to 4.55 the batch size came before the length."""
    is_old = "max_cache_len" in named or (len(args) > 2 and not isinstance(args[2], bool))
    given = _named(_OLD_STATIC if is_old else _NEW_STATIC, args, named)
    if (rows := given.pop("batch_size", None)) is not None and given.get("max_batch_size") is None:
        given["max_batch_size"] = rows
    if given.get("config") is None:
        raise CacheError("StaticCache needs config=model.config")
    return _ours("StaticCache", given, _STATIC)
