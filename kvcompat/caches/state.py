"""A cache's list of layers: building it, emptying it, and keeping its state for later."""

import copy
from typing import Any, TypeVar

import torch

from kvcompat.adapters import subclasses
from kvcompat.adapters.foreign import Foreign, store_of
from kvcompat.adapters.layer import Layer, whole_number
from kvcompat.adapters.plan import Planned
from kvcompat.adapters.surface import NoSuchLayer
from kvcompat.attention.history import GIVEN, UNKNOWN, History
from kvcompat.attention.step import Managed
from kvcompat.caches.passes import Passes
from kvcompat.storage import journal
from kvcompat.storage.base import Store
from kvcompat.storage.growing import Growing

MAX_LAYERS = 10_000
C = TypeVar("C", bound="Layered")


class _Frame:
    """All of a cache but the contents of our own layers, which the journal notes one by one as they are used."""

    def __init__(self, cache: "Layered") -> None:
        self.cache = cache

    def snapshot(self) -> Any:
        state = {name: _shallow(value) for name, value in vars(self.cache).items() if name != "_step"}
        return state, [(each, each.snapshot()) for each in map(Foreign, self.cache._foreign_layers())]

    def restore(self, snapshot: Any) -> None:
        state, foreign = snapshot
        self.cache.__dict__ = {"_step": self.cache._step, **{name: _shallow(value) for name, value in state.items()}}
        for store, contents in foreign:
            store.restore(contents)


def _shallow(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | History | Passes) else value


class Layered(Managed):
    _layers: list[Any]
    _born: int
    _history_kind: type[History] = History
    _plan: tuple[Planned, ...] = ()
    """The layers of a cache made from a config. Its foreign layers are blanks, to copy."""

    def __new__(cls: type[C], *args: Any, **kwargs: Any) -> C:
        """All state starts here, because subclasses written for 4.36 never call `__init__`."""
        self = object.__new__(cls)
        if isinstance(self, torch.nn.Module):  # 4.44 to 4.49
            torch.nn.Module.__init__(self)
        self._layers = []
        self._born = -1 if torch.compiler.is_compiling() else journal.backward_pass()
        self._forget()
        return self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("kvcompat.caches"):
            subclasses.adapt(cls)
            cls._customised = str(cls.update.__module__).partition(".")[0] != "kvcompat" or cls._customised

    def _forget(self) -> None:
        self._history, self._passes, self._counted = self._history_kind(), Passes(), None
        self._unseen = GIVEN
        """The history's mark for tokens that did not come through an attached model."""
        self._trouble: str | None = None
        """Why the cache cannot be used until it is reset."""
        self._updated: dict[int, bool] = {}
        """`is_updated`, when this is a cross-attention cache."""
        self._loaded_layers = 0
        """How many layers a loaded cache has, until a model has been found to have as many."""

    @property
    def layers(self) -> list[Any]:
        if journal.OPEN:
            journal.touch(_Frame(self), self)
        return self._layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = layers

    def _foreign_layers(self) -> list[Any]:
        return [layer for layer in self._layers if not isinstance(layer, Layer)]

    def _foreign_attention(self) -> bool:
        return any(Foreign(layer).attends for layer in self._foreign_layers())

    def _new_store(self, window: int | None) -> Store:
        return Growing(window)

    def _new_layer(self, planned: Planned) -> Any:
        if planned.foreign is not None:
            return copy.deepcopy(planned.foreign)
        return (
            self.layer_class_to_replicate() if self.layer_class_to_replicate else Layer(self._new_store(planned.window))
        )

    def _follow(self, plan: list[Planned]) -> None:
        self._plan = tuple(plan)
        self.layers = [self._new_layer(planned) for planned in plan]

    def _checked_index(self, layer_idx: Any) -> int:
        index = whole_number(layer_idx, "layer_idx")
        limit = len(self.layers) if self._plan else MAX_LAYERS
        if not 0 <= index < limit:
            reason = "the config has" if self._plan else "a cache has at most"
            raise NoSuchLayer(f"layer_idx is {index}, but {reason} {limit} layers, counted from 0")
        return index

    def append_new_layers(self, layer_idx: int) -> None:
        self.layers.extend(
            [self._new_layer(Planned()) for _ in range(len(self.layers), self._checked_index(layer_idx) + 1)]
        )

    def _assign(self, index: int, side: int, tensor: Any) -> None:
        self.append_new_layers(index)
        store_of(self.layers[index]).assign(side, tensor)

    def _drop_unused_layers(self) -> None:
        while len(self.layers) > len(self._plan) and not store_of(self.layers[-1]).used:
            self.layers.pop()

    def reset(self) -> None:
        """Become as new."""
        del self.layers[len(self._plan) :]
        for index, (layer, planned) in enumerate(zip(self.layers, self._plan, strict=False)):
            if planned.foreign is not None:  # transformers' own reset keeps the batch size
                self.layers[index] = self._new_layer(planned)
            else:
                store_of(layer).reset()
        self._forget()

    def _fresh(self: C) -> C:
        twin = self._sharing_settings()
        twin._follow(list(self._plan))
        twin._forget()
        return twin

    def _sharing_settings(self: C) -> C:
        twin = object.__new__(type(self))
        twin.__dict__ = {name: _shallow(value) for name, value in vars(self).items()} | {"_step": None}
        return twin

    def __copy__(self: C) -> C:
        """An independent cache. Growing layers share their memory until one of the two overwrites it."""
        twin = self._sharing_settings()
        forks = [store.fork() for store in self._stores()]
        twin.layers = [fork.layer if isinstance(fork, Foreign) else Layer(fork) for fork in forks]
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A cache that transformers pickled has `key_cache` and `value_cache`, which go through their setters."""
        lists = {name: state[name] for name in ("key_cache", "value_cache", "layers") if name in state}
        self.__dict__.update({name: value for name, value in state.items() if name not in lists})
        for name, value in lists.items():
            setattr(self, name, value)

    def snapshot(self) -> Any:
        ours = [layer.store for layer in self.layers if isinstance(layer, Layer)]
        return _Frame(self).snapshot(), [(store, store.snapshot()) for store in ours]

    def restore(self, snapshot: Any) -> None:
        _Frame(self).restore(snapshot[0])
        for store, contents in snapshot[1]:
            store.restore(contents)

    def _synced_history(self) -> History:
        """The history, with marks for what has happened to the cache outside an attached model."""
        ours, seen = [layer.store for layer in self.layers if isinstance(layer, Layer)], self.get_seq_length()
        if any(store.edited for store in ours):
            self._history, self._unseen = self._history_kind(), GIVEN
            for store in ours:
                store.edited = False
        self._history.truncate(seen)
        if self._history.length < seen:
            self._history.mark(self._unseen, seen - self._history.length)
        return self._history

    def _seen_unattached(self) -> None:
        self._unseen = UNKNOWN
