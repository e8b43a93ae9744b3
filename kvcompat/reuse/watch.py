"""`Watch`: notice, in a fraction of a decoding step, that a model may have changed since it was last inspected."""

import weakref
from itertools import repeat

import torch
from torch import nn

from kvcompat import torch_private
from kvcompat.adapters import models
from kvcompat.reuse import user_code

_FLAGS = ("_disable_adapters", "training")
_WATCHES: "weakref.WeakKeyDictionary[nn.Module, Watch]" = weakref.WeakKeyDictionary()


class Watch:
    """One state of a model. It misses writes through `.data`, so it never stands in for a fingerprint."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [weakref.ref(module) for module in model.modules()]
        self._keepers = [weakref.ref(module) for module in models.position_offsets(model)]
        self._stamp = self._take_stamp()
        self.inspection = user_code.inspect(model)

    @classmethod
    def of(cls, model: nn.Module, inspect: bool) -> "Watch":
        """The same object as last time, if the model is in the same state. With `inspect`, look into all its code."""
        known = _WATCHES.get(model)
        if (
            known is None
            or known._take_stamp() != known._stamp
            or (inspect and user_code.inspect(model) != known.inspection)
        ):
            known = _WATCHES[model] = cls(model)
        return known

    @property
    def offset_keepers(self) -> list[nn.Module]:
        """See `models.position_offsets`."""
        return [module for each in self._keepers if (module := each()) is not None]

    def _take_stamp(self) -> list[object] | None:
        modules = list(map(weakref.ref.__call__, self._modules))
        if None in modules:
            return None
        states = list(map(vars, modules))
        adapters = repr(list(filter(None, map(dict.get, states, repeat("_active_adapter")))))
        forwards = list(map(bool, map(dict.get, states, repeat("forward"))))
        flags = [list(map(dict.get, states, repeat(name))) for name in _FLAGS]
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        return [adapters, forwards, flags, autocast, torch_private.structure(states)]
