"""Layers that stay transformers' own, such as linear attention's, behind the operations of a storage."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import cache_utils

from kvcompat.adapters import upstream
from kvcompat.adapters.layer import Layer
from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, Rows, State, Store, bytes_of


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of nested containers, with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: _mapped(item, change) for key, item in value.items()})
        return twin
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return value


class Foreign(Store):
    """Also serves for a whole cache of transformers', as far as `snapshot` and `restore` go."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def _tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        _mapped(vars(self.layer), found.append)
        return [tensor for tensor in found if tensor.ndim > 1]

    @property
    def attends(self) -> bool:
        return isinstance(self.layer, upstream.AttentionLayer)

    @property
    def seen(self) -> Any:
        return self.layer.get_seq_length() if hasattr(self.layer, "get_seq_length") else 0

    @property
    def rows(self) -> int:
        return max((len(tensor) for tensor in self._tensors()), default=0)

    @property
    def nbytes(self) -> int:
        return bytes_of(*self._tensors())

    def check(self, keys: Tensor, values: Tensor) -> None:
        """transformers checks as it goes."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Pair:
        if not hasattr(self.layer, "update"):
            raise CacheError("this is a linear-attention layer, which holds no keys and values; check the layer index")
        pair: Pair = self.layer.update(keys, values, *args, **kwargs)
        return pair

    def tensor(self, side: int) -> Any:
        return getattr(self.layer, ("keys", "values")[side], None)

    def assign(self, side: int, tensor: Any) -> None:
        setattr(self.layer, ("keys", "values")[side], tensor)

    def obstacle(self, length: int) -> str | None:
        recurrent = isinstance(self.layer, upstream.LinearLayer)
        recorded = getattr(self.layer, "record_past", False)
        if self.rows and not recorded and (recurrent or type(self.layer) is not upstream.DynamicLayer):
            return f"a {type(self.layer).__name__} keeps no past states; use `with cache.temporary():`, or reset()"
        return None

    def remove(self, tokens: int) -> None:
        """A recording layer also needs the call with 0, on which it drops its record."""
        if self.rows and (tokens or getattr(self.layer, "record_past", False)):
            self.layer.crop(-tokens)

    def truncate(self, length: int) -> None:
        self.remove(int(self.seen) - length)

    def select(self, rows: Rows) -> None:
        self.layer.reorder_cache(rows.tensor)

    def reset(self) -> None:
        self.layer.reset()

    def offload(self) -> None:
        """Recurrent states are small, and stay on their device."""

    def detach(self) -> None:
        self.layer.__dict__ = _mapped(vars(self.layer), Tensor.detach)

    def fork(self) -> "Foreign":
        twin = Foreign(copy.copy(self.layer))
        twin.layer.__dict__ = self.snapshot()
        return twin

    def snapshot(self) -> Any:
        """Growing layers replace their keys and values. All other tensors may be written in place."""
        grows = isinstance(self.layer, upstream.DynamicLayer | upstream.DynamicCache)
        safe = ("keys", "values", "key_cache", "value_cache") if grows else ()
        return {
            name: _mapped(value, (lambda tensor: tensor) if name in safe else Tensor.clone)
            for name, value in vars(self.layer).items()
        }

    def restore(self, snapshot: Any) -> None:
        self.layer.__dict__ = snapshot
        self.layer.__dict__ = self.snapshot()

    def state(self) -> State:
        return {"class": type(self.layer).__name__, "attributes": vars(self.layer)}

    def load(self, state: State) -> None:
        vars(self.layer).update(state["attributes"])

    @classmethod
    def blank(cls, state: State) -> "Foreign":
        """An object of the saved class, which must be a layer class that the installed release has."""
        kind = getattr(cache_utils, state["class"], None)
        bases = upstream.AttentionLayer, upstream.LinearLayer, upstream.DummyLayer
        if not isinstance(kind, type) or not issubclass(kind, bases):
            raise CacheError(f"it has a {state['class']}, which this release of transformers lacks")
        return cls(object.__new__(kind))


def store_of(layer: Any) -> Store:
    return layer.store if isinstance(layer, Layer) else Foreign(layer)


def parts_of_stock(cache: Any) -> list[Any]:
    """The objects that hold the state of one of transformers' caches."""
    if isinstance(cache, upstream.EncoderDecoderCache):
        return [cache, *parts_of_stock(cache.self_attention_cache), *parts_of_stock(cache.cross_attention_cache)]
    return [cache, *getattr(cache, "layers", ())]
