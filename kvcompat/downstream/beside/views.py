"""The standard library as pinned code sees it, where a function takes the name of a module as a string."""

import importlib
import importlib.metadata
import importlib.util
import io
import pickle
import sys
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache, partial
from types import ModuleType
from typing import Any

from kvcompat.downstream.beside.private import PrivateCopy

PACKAGES = ("importlib", "pickle", "sys", "unittest")


@cache
def view(copy: PrivateCopy, module: ModuleType) -> ModuleType:
    changes = _changes(copy, module)
    return module if changes is None else _changed(copy, module, changes)


def _changed(copy: PrivateCopy, module: ModuleType, changes: dict[str, Any]) -> ModuleType:
    """All other names are read from and written to the module itself."""

    class View(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = changes[name] if name in changes else getattr(module, name)
            return view(copy, value) if type(value) is ModuleType else value

        def __setattr__(self, name: str, value: Any) -> None:
            if name in changes:
                changes[name] = value
            else:
                setattr(module, name, value)

        def __delattr__(self, name: str) -> None:
            delattr(module, name)

    return View(module.__name__)


def _changes(copy: PrivateCopy, module: Any) -> dict[str, Any] | None:
    def by_name(function: Callable[..., Any], name: str, package: str | None = None) -> Any:
        return function(copy.private(name), package and copy.private(package))

    match module.__name__:
        case "sys":
            return {"modules": _Modules(copy)}
        case "importlib":
            return {"import_module": partial(by_name, module.import_module)}
        case "importlib.util":
            return {
                "find_spec": partial(by_name, module.find_spec),
                "spec_from_file_location": partial(_spec_from_file, copy),
            }
        case "importlib.metadata":
            return {
                "distribution": copy.distribution,
                "metadata": lambda distribution_name: copy.distribution(distribution_name).metadata,
                "version": lambda distribution_name: copy.distribution(distribution_name).version,
            }
        case "pickle":
            return _unpickling(copy)
        case "unittest":
            return {}  # for the sake of `unittest.mock`
        case "unittest.mock":

            def patch(target: str, *args: Any, **kwargs: Any) -> Any:
                return module.patch(copy.private(target), *args, **kwargs)

            vars(patch).update(vars(module.patch))
            return {"patch": patch}
    return None


def _spec_from_file(copy: PrivateCopy, name: str, *args: Any, **kwargs: Any) -> Any:
    """A release runs its own `__init__.py` a second time in this way."""
    return importlib.util.spec_from_file_location(copy.private(name), *args, **kwargs)


class _Modules(MutableMapping[str, Any]):
    def __init__(self, copy: PrivateCopy) -> None:
        self._private = copy.private

    def __getitem__(self, name: str) -> Any:
        return sys.modules[self._private(name) if isinstance(name, str) else name]

    def __setitem__(self, name: str, module: Any) -> None:
        sys.modules[self._private(name)] = module

    def __delitem__(self, name: str) -> None:
        del sys.modules[self._private(name)]

    def __iter__(self) -> Iterator[str]:
        return (name for name in list(sys.modules) if self._private(name) == name)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[str, Any]:
        return dict(self)


def _unpickling(copy: PrivateCopy) -> dict[str, Any]:
    """A pickle that the release wrote when it was the installed one gives that release's classes."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str, /) -> Any:
            return super().find_class(copy.private(module), name)

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    return {"Unpickler": Unpickler, "load": load, "loads": lambda data, **options: load(io.BytesIO(data), **options)}
