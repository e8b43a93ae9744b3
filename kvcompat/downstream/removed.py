"""Put removed names back into the modules of transformers."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

import transformers

from kvcompat.downstream.patches import Patches
from kvcompat.errors import CacheError


def refusal(name: str, remedy: str) -> type:
    """A class that can be imported, subclassed and tested for, and that raises when someone tries to use it."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise CacheError(f"transformers has removed {name}, and kvcompat cannot restore it; {remedy}")

    return type(name, (), {"__init__": refuse, "__module__": __name__})


def export(patches: Patches, home: str, names: dict[str, Any], top_level: bool = False, replace: bool = False) -> None:
    """Offer `names` in `transformers.<home>`, made anew if it is gone. Existing names stay unless `replace`."""
    path = f"transformers.{home}"
    if path not in sys.modules and find_spec(path) is None:
        parent, _, child = path.rpartition(".")
        sys.modules[path] = module_from_spec(ModuleSpec(path, None, is_package=True))
        patches.on_close(sys.modules.pop, path, None)
        patches.set(import_module(parent), child, sys.modules[path])
    module = import_module(path)
    for name, value in names.items():
        (patches.set if replace else patches.add)(module, name, value)
    if top_level:
        offered = {name: getattr(module, name) for name in names}

        def lookup(original: Any, package: Any, name: str) -> Any:
            return offered[name] if name in offered and package.__name__ == "transformers" else original(package, name)

        # Some releases import themselves a second time, so the package is not always the same object.
        patches.wrap(type(transformers), "__getattr__", lookup)
        for package in {transformers, sys.modules["transformers"]}:
            for name in offered.keys() & vars(package).keys():
                patches.set(package, name, offered[name])
