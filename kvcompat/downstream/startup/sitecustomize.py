"""Runs at the start of every Python process under `kvcompat run` and `compare`, which put this folder on PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, path: list[str]) -> None:
    spec = PathFinder.find_spec(name, path)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if "kvcompat" not in sys.modules:  # the one that started the run, even if this process could not find it
    _load("kvcompat", [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])
import_module("kvcompat.downstream.launched").start()
_load("sitecustomize", sys.path)  # the one that this file hides
