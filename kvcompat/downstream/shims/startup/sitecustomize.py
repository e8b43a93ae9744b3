"""Runs at the start of every Python process under `kvcompat run`, which puts this folder on PYTHONPATH.

The shims are installed when transformers or kvcompat is first imported. A script can still set environment variables
before that, and a process that needs neither starts as fast as ever.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_DOWNSTREAM = os.path.dirname(os.path.dirname(_HERE))


def _load(name: str, path: list[str], register: bool) -> ModuleType | None:
    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.loader is None:
        return None
    module = module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _install(module: ModuleType) -> None:
    if _hook not in sys.meta_path:
        return
    sys.meta_path.remove(_hook)
    if "kvcompat" not in sys.modules:  # the one that started the run, even if this process could not find it
        _load("kvcompat", [os.path.dirname(os.path.dirname(_DOWNSTREAM))], register=True)
    import_module("kvcompat").install()


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_hook = vars(_load("import_hook", [_DOWNSTREAM], register=False))["AfterImport"](
    {"kvcompat", "transformers"}.__contains__, _install
)
sys.meta_path.insert(0, _hook)
_load("sitecustomize", sys.path, register=True)  # the one that this file hides
