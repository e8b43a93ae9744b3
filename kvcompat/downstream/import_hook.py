"""Run a function when a module has been imported. Imports the standard library only."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """A finder for `sys.meta_path` that lets the other finders find a wanted module, and visits it once it has run."""

    def __init__(self, wanted: Callable[[str], object], visit: Callable[[ModuleType], None]) -> None:
        self.wanted, self.visit = wanted, visit

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.wanted(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = _VisitingLoader(spec.loader, self.visit)
            spec.loader = loader
        return spec


def when_imported(name: str, visit: Callable[[ModuleType], None]) -> None:
    """Visit a module: now if it is loaded, and otherwise once it has run."""
    if name in sys.modules:
        visit(sys.modules[name])
    else:
        sys.meta_path.insert(0, AfterImport(name.__eq__, visit))


class _VisitingLoader:
    def __init__(self, loader: Any, visit: Callable[[ModuleType], None]) -> None:
        self._loader, self._visit = loader, visit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._visit(module)
