"""`key_cache` and `value_cache`: lists that read from and write to a cache's layers."""

from collections.abc import Iterable, MutableSequence
from typing import TYPE_CHECKING, Any, Protocol

from kvcompat.adapters.layer import Layer
from kvcompat.adapters.upstream import StockLayer


class LayerList(Protocol):
    """What a `TensorList` needs of a cache. `name` is "keys" or "values"."""

    layers: list[StockLayer]

    def assign(self, index: int, name: str, tensor: object) -> None: ...

    def drop_unused_layers(self) -> None: ...


class _Placeholder:
    """torch reads a list's memory directly. It finds these there, and so calls us to fetch the real items."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def real(value: Any) -> Any:
            return list(value) if isinstance(value, TensorList) else value

        return func(*map(real, args), **{name: real(value) for name, value in (kwargs or {}).items()})


if TYPE_CHECKING:  # a type checker cannot order the two bases
    _List = MutableSequence[Any]
else:

    class _List(MutableSequence, list):
        def __init__(self) -> None:
            list.__init__(self, [_Placeholder()])


class TensorList(_List):
    """It ends at the last layer that holds something, so `len(cache.key_cache) == layer_idx` means "append"."""

    def __init__(self, cache: LayerList, name: str) -> None:
        super().__init__()
        self._cache, self._name = cache, name

    def _holds(self, layer: StockLayer) -> bool:
        if isinstance(layer, Layer):  # reading its tensors may copy them
            return layer.noted_store().has()[self._name == "values"]
        return getattr(layer, self._name, None) is not None

    def __len__(self) -> int:
        layers = self._cache.layers
        return next((end for end in range(len(layers), 0, -1) if self._holds(layers[end - 1])), 0)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        tensor = getattr(self._cache.layers[self._position(index)], self._name, None)
        return [] if tensor is None else tensor  # the list API's mark for a skipped layer

    def _position(self, index: int) -> int:
        length = len(self)
        if not -length <= index < length:
            raise IndexError(f"the cache holds {length} layers, so it has no layer {index}")
        return index % length

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            items = list(self)
            items[index] = value
            self.replace(items)
        else:
            self._cache.assign(self._position(index), self._name, value)

    def __delitem__(self, index: Any) -> None:
        items = list(self)
        del items[index]
        self.replace(items)

    def insert(self, index: Any, value: Any) -> None:
        if index >= len(self):
            self._cache.assign(len(self), self._name, [] if value is None else value)
        else:
            self[index:index] = [value]

    def replace(self, items: Iterable[Any]) -> None:
        items = [[] if item is None else item for item in items]
        for index, item in reversed(list(enumerate(items + [None] * (len(self) - len(items))))):
            self._cache.assign(index, self._name, item)
        self._cache.drop_unused_layers()

    def copy(self) -> list[Any]:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()

    def __repr__(self) -> str:
        return repr(list(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list) and len(self) == len(other) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Any) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: Any) -> list[Any]:
        return list(self) * times  # type: ignore[no-any-return]
