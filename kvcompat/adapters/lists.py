"""`key_cache` and `value_cache`: lists that read from and write to a cache's layers."""

from collections.abc import Iterable, MutableSequence
from typing import TYPE_CHECKING, Any

from kvcompat.adapters.foreign import store_of

if TYPE_CHECKING:
    from kvcompat.adapters.surface import Surface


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

    def __init__(self, cache: "Surface", side: int) -> None:
        super().__init__()
        self._cache, self._side = cache, side

    def __len__(self) -> int:
        layers = self._cache.layers
        return next((end for end in range(len(layers), 0, -1) if store_of(layers[end - 1]).has(self._side)), 0)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        tensor = store_of(self._cache.layers[self._position(index)]).tensor(self._side)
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
            self._cache._assign(self._position(index), self._side, value)

    def __delitem__(self, index: Any) -> None:
        items = list(self)
        del items[index]
        self.replace(items)

    def insert(self, index: Any, value: Any) -> None:
        if index >= len(self):
            self._cache._assign(len(self), self._side, [] if value is None else value)
        else:
            self[index:index] = [value]

    def replace(self, items: Iterable[Any]) -> None:
        items = [[] if item is None else item for item in items]
        for index, item in reversed(list(enumerate(items + [None] * (len(self) - len(items))))):
            self._cache._assign(index, self._side, item)
        self._cache._drop_unused_layers()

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
