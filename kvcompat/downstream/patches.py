"""Changes to other people's classes and modules, each recorded with the way to undo it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch  # noqa: F401 - when torch 2.6 compiles one of the wrappers, its code looks for this name here

from kvcompat.downstream.import_hook import AfterImport

_ABSENT = object()


class Patches:
    """`close()` undoes every change, the last one first."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def on_close(self, undo: Callable[..., object], *args: Any) -> None:
        self._undo.callback(undo, *args)

    def close(self) -> None:
        self._undo.close()

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.on_close(_restore, owner, name, value, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def add(self, owner: Any, name: str, value: Any) -> None:
        """Set a name unless the release has it."""
        if not hasattr(owner, name):
            self.set(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route calls of a function or of any kind of method through `around(original, *args, **kwargs)`."""
        found = inspect.getattr_static(owner, name)
        original = found.__func__ if isinstance(found, classmethod) else getattr(owner, name)

        @wraps(original, updated=("__dict__",) if inspect.isfunction(original) else ())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, type(found)(wrapper) if isinstance(found, classmethod | staticmethod) else wrapper)

    def rebase(self, cls: type, *bases: type) -> None:
        self.on_close(setattr, cls, "__bases__", cls.__bases__)
        cls.__bases__ = bases

    def rerun_subclass_hook(self, cls: Any) -> None:
        """Let the bases of a class that has changed adapt it, as they did when it was defined."""
        before = dict(vars(cls))
        super(cls, cls).__init_subclass__()
        for name, value in vars(cls).items():
            if before.get(name, _ABSENT) is not value:
                self.on_close(_restore, cls, name, value, before.get(name, _ABSENT))

    def each_subclass(self, base: Any, visit: Callable[[Any], None]) -> None:
        """Visit the subclasses of `base`: those that exist, and each new one as it is defined."""
        own = vars(base).get("__init_subclass__")

        def init_subclass(cls: Any, /, **kwargs: Any) -> None:
            (super(base, cls).__init_subclass__ if own is None else partial(own.__func__, cls))(**kwargs)
            visit(cls)

        self.set(base, "__init_subclass__", classmethod(init_subclass))
        for cls in dict.fromkeys(_descendants(base)):
            visit(cls)

    def each_module(self, wanted: Callable[[str], object], visit: Callable[[ModuleType], None]) -> None:
        """Visit the modules with a wanted name: those that are loaded, and each new one once it has run."""
        hook = AfterImport(wanted, visit)
        sys.meta_path.insert(0, hook)
        self.on_close(sys.meta_path.remove, hook)
        for name, module in list(sys.modules.items()):
            if wanted(name):
                visit(module)


def _restore(owner: Any, name: str, ours: Any, before: Any) -> None:
    if vars(owner).get(name, _ABSENT) is not ours:  # someone has patched it since, and that patch is theirs to undo
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _descendants(base: Any) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from _descendants(cls)
