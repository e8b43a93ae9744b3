"""Pickles name a class by its module, which for a pinned release is not the one that the class was written for."""

import pickle
import sys
from contextlib import nullcontext
from functools import wraps
from types import ModuleType
from typing import Any

from kvcompat.downstream.beside.private import PrivateCopy
from kvcompat.downstream.beside.scopes import pinned_to
from kvcompat.downstream.beside.views import view


def adapt_torch_load(torch: Any) -> None:
    """Pinned code reads the files that its release wrote when it was the installed one."""
    original = torch.load

    @wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        copy = pinned_to(sys._getframe(1).f_globals)
        if copy is None:
            return original(*args, **kwargs)
        if kwargs.get("weights_only") is False and len(args) < 3 and kwargs.get("pickle_module") is None:
            kwargs["pickle_module"] = view(copy, pickle)
        aliases = _aliases(copy, torch.serialization.get_safe_globals())
        with torch.serialization.safe_globals(aliases) if aliases else nullcontext():
            return original(*args, **kwargs)

    torch.load = load


def _aliases(copy: PrivateCopy, allowed: list[Any]) -> list[tuple[type, str]]:
    """The release's classes that the program has allowed, under their public names."""
    own = (cls for cls in allowed if isinstance(cls, type) and copy.public(cls.__module__) != cls.__module__)
    return [(cls, f"{copy.public(cls.__module__)}.{cls.__qualname__}") for cls in own]


def rename_compiled_classes(copy: PrivateCopy, extension: ModuleType) -> None:
    """The classes of tokenizers have their module's public name compiled in."""
    for value in vars(extension).values():
        if isinstance(value, ModuleType):
            rename_compiled_classes(copy, value)
        elif isinstance(value, type) and copy.private(value.__module__) != value.__module__:
            value.__module__ = copy.private(value.__module__)
