"""`QuantizedCache`: every token, in 8, 4 or 2 bits."""

from types import FrameType
from typing import Any

from torch import Tensor

from kvcompat.adapters import callers, plan, release, upstream
from kvcompat.adapters.layer import whole_number
from kvcompat.caches.base import Options
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, State, Store
from kvcompat.storage.quantized import Quantized
from kvcompat.storage.slots import Precision

_DEFAULTS = {"nbits": 4, "q_group_size": 32, "residual_length": 128}
_STOCK_ORDER = ("backend", "config", "nbits", "axis_key", "axis_value", "q_group_size", "residual_length")
# The layout is always KIVI's, in plain torch, and the rest comes from the tensors.
_UNUSED = {"backend", "axis_key", "axis_value", "compute_dtype", "device"}


def checked_bits(bits: Any, name: str) -> int:
    if isinstance(bits, bool) or bits not in (8, 4, 2):
        raise CacheError(f"{name} must be 8, 4 or 2, not {bits!r}")
    return int(bits)


class QuantizedCache(DynamicCache):
    """`QuantizedCache(nbits, q_group_size, residual_length)`, or the arguments of any release's class.

    Keys share a scale per channel over `q_group_size` tokens, and values per token over as many channels. At least the
    last `residual_length` tokens stay as they are.
    """

    _lossless = False

    def __init__(self, *args: Any, **named: Any) -> None:
        release.require("QuantizedCache")
        first = args[0] if args else None
        order = _STOCK_ORDER if isinstance(first, str) else ("cache_config",) if hasattr(first, "nbits") else _DEFAULTS
        given = dict(zip(order, args, strict=False)) | named
        if (old := given.pop("cache_config", None)) is not None:
            given = (old if isinstance(old, dict) else vars(old)) | given
        if unknown := given.keys() - {*_DEFAULTS, *_UNUSED, "config"}:
            raise CacheError(f"QuantizedCache has no argument {min(unknown)}; it takes {', '.join(_DEFAULTS)}")
        defaults = _DEFAULTS | ({"nbits": 8} if given.get("backend") == "fp8" else {})
        self._configure({name: value if given.get(name) is None else given[name] for name, value in defaults.items()})
        if given.get("config") is not None:
            self._follow(plan.plan(given["config"]))

    def _configure(self, settings: State) -> None:
        self.nbits = checked_bits(settings["nbits"], "nbits")
        self.q_group_size = whole_number(settings["q_group_size"], "q_group_size", 1)
        self.residual_length = whole_number(settings["residual_length"], "residual_length", 0)

    def _settings(self) -> State:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def _new_store(self, window: int | None) -> Store:
        precision = Precision(self.nbits, self.q_group_size, self.q_group_size)
        return Quantized(precision, self.residual_length, window if upstream.BUILDS_LAYERS else None)

    def _update(
        self, store: Any, keys: Tensor, values: Tensor, index: int, options: Options, frame: FrameType | None
    ) -> Pair:
        fresh = not store.seen
        pair = super()._update(store, keys, values, index, options, frame)
        if fresh and frame is not None and not self._is_cross:
            padding = callers.left_padding(frame)
            store.padding = None if padding is None else padding.expand(len(keys))
        store.settle(keys.shape[2])
        return pair
