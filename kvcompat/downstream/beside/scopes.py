"""Which code is pinned to which release."""

import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, NamedTuple

from kvcompat.downstream.beside.private import PrivateCopy
from kvcompat.errors import CacheError

Namespace = Mapping[str, Any]  # the globals of a module
_NEVER_PINNED = ("kvcompat", "torch", "transformers", "huggingface_hub")
_ENVIRONMENTS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}", f"{os.sep}lib{os.sep}python3")
_real_folder = cache(os.path.realpath)


class Scope(NamedTuple):
    """A package, by its name and its files, since a script inside it runs under another name. Or only files."""

    name: str | None
    paths: tuple[str, ...]

    def __str__(self) -> str:
        return self.name or self.paths[0]

    def holds(self, namespace: Namespace) -> bool:
        name, file = str(namespace.get("__name__")), namespace.get("__file__")
        if name.partition(".")[0] in _NEVER_PINNED:
            return False
        if self.name is not None and (name + ".").startswith(self.name + "."):
            return True
        file = _real_path(file) + os.sep if isinstance(file, str) else ""
        inside = (file[len(path) :] for path in self.paths if file.startswith(path + os.sep))
        return any(not any(mark in rest for mark in _ENVIRONMENTS) for rest in inside)


COPIES: dict[str, PrivateCopy] = {}  # by the private name of each of their packages
PINS: dict[Scope, PrivateCopy] = {}


def pinned_to(namespace: Namespace) -> PrivateCopy | None:
    """The release that a module's imports give. Of two nested scopes, the inner one counts."""
    own = COPIES.get(str(namespace.get("__name__")).partition(".")[0])
    scopes = [] if own else [scope for scope in tuple(PINS) if scope.holds(namespace)]
    return PINS[max(scopes, key=lambda scope: max(map(len, scope.paths), default=0))] if scopes else own


def _real_path(file: str) -> str:
    folder, name = os.path.split(os.path.abspath(file))
    return os.path.join(_real_folder(folder), name)


def running() -> Iterator[Namespace]:
    """The modules that led to this call, among them those whose import is under way."""
    frame: Any = sys._getframe()
    while frame is not None:
        yield frame.f_globals
        frame = frame.f_back


def loaded() -> Iterator[Namespace]:
    return (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))


def scope_of(target: str | os.PathLike[str]) -> Scope:
    """A string is a module's name if there is such a module, and a path otherwise. Nothing is imported."""
    if not isinstance(target, str | os.PathLike):
        raise CacheError(f"pin takes the names of packages and the paths of folders, not {target!r:.80}")
    if isinstance(target, str):
        if target.partition(".")[0] in _NEVER_PINNED:
            raise CacheError(f"{target} cannot be pinned; name the packages that import transformers")
        if (paths := _locations(target)) is not None:
            return Scope(target, tuple(map(_real_location, paths)))
    if not os.path.exists(path := os.path.expanduser(target)):
        raise CacheError(f"cannot pin {os.fspath(target)!r}: there is no such package on sys.path, and no such folder")
    return Scope(None, (_real_location(path),))


def _real_location(path: str) -> str:
    return os.path.realpath(path) if os.path.isdir(path) else _real_path(path)


def _locations(name: str) -> list[str] | None:
    for namespace in (*running(), getattr(sys.modules.get(name), "__dict__", {})):
        if namespace.get("__name__") == name:
            return list(namespace.get("__path__") or filter(None, [namespace.get("__file__")]))
    if not all(map(str.isidentifier, name.split("."))):
        return None
    parent, _, child = name.rpartition(".")
    spec = PathFinder.find_spec(child, _locations(parent) or []) if parent else find_spec(name)
    return None if spec is None else list(spec.submodule_search_locations or filter(None, [spec.origin]))
