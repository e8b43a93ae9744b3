"""Refuses a cache of one release in a model of another, which could otherwise be copied or ignored in silence."""

import re
import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch

from kvcompat.downstream.patches import Patches
from kvcompat.errors import CacheError

_RELEASE = re.compile(r"transformers(_\d\w*)?(?=\.)")
_CACHE_KEYWORDS = ("past_key_values", "past_key_value", "cache")


def guard_models(module: ModuleType, owner: str, method: str) -> None:
    Patches().wrap(getattr(module, owner), method, partial(_call_model, module.__name__))


def guard_caches(module: ModuleType) -> None:
    """The installed release is left as it is, so the cache itself has to notice whose model asks."""
    base = module.Cache
    for cls in {value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base)}:
        for method in {"get_seq_length", "update", "__len__"} & vars(cls).keys():
            Patches().wrap(cls, method, partial(_call_cache, module.__name__))
    inherited = getattr(base, "__getattr__", object.__getattribute__)

    def missing(cache: Any, name: str) -> Any:
        if not torch.compiler.is_compiling():
            _require_same(module.__name__, sys._getframe(1).f_globals.get("__name__"))
        return inherited(cache, name)

    base.__getattr__ = missing


def _call_model(home: str, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        for value in (*args, *map(kwargs.get, _CACHE_KEYWORDS)):
            for cls in type(value).__mro__:
                if cls.__name__ == "Cache":
                    _require_same(cls.__module__, home)
    return original(model, *args, **kwargs)


def _call_cache(home: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _require_same(home, sys._getframe(2).f_globals.get("__name__"))
    return original(*args, **kwargs)


def _require_same(cache_module: str, model_module: object) -> None:
    cache, model = _RELEASE.match(cache_module), _RELEASE.match(str(model_module))
    if cache and model and cache[0] != model[0]:
        raise CacheError(
            f"this cache belongs to {_label(cache)}, and the model to {_label(model)}; "
            "make the cache with the model's own release, or let the model make it"
        )


def _label(release: re.Match[str]) -> str:
    return f"the pinned transformers {release[1][1:].replace('_', '.')}" if release[1] else "the installed transformers"
