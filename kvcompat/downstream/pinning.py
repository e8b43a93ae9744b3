"""`pin()`: give chosen packages another release of transformers, while the rest of the process keeps its own."""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from kvcompat.downstream.beside import importlib_bootstrap, pickles
from kvcompat.downstream.beside.private import REMOTE_CODE, MissingDependencies, PrivateCopy
from kvcompat.downstream.beside.scopes import COPIES, PINS, Namespace, Scope, loaded, pinned_to, running, scope_of
from kvcompat.downstream.import_hook import when_imported
from kvcompat.downstream.releases import store
from kvcompat.downstream.releases.companions import companions_of
from kvcompat.downstream.releases.versions import Wanted, parse_companion, parse_release
from kvcompat.errors import CacheError

_lock = threading.RLock()


def pin(release: str, *packages: str | os.PathLike[str]) -> ModuleType:
    """Make `import transformers` give `release` inside the named packages, modules or folders, and return it.

    Call it before they are imported. The release is fetched on first use. A name with a version, such as
    "peft==0.10.0", gives the release and its packages their own copy of that package.
    """
    wanted = parse_release(release)
    versioned = [each for each in packages if isinstance(each, str) and "==" in each and not os.path.exists(each)]
    chosen = [parse_companion(each) for each in versioned]
    scopes = [scope_of(each) for each in packages if each not in versioned]
    with _lock:
        copy = _copy_of(store.get(wanted), chosen)
        for scope in scopes:
            _check(scope, copy)
        _activate([copy], dict.fromkeys(scopes, copy))
    return import_module(copy.private("transformers"))


def _copy_of(release: store.Fetched, chosen: list[Wanted]) -> PrivateCopy:
    copy = next((each for each in COPIES.values() if each.release.version == release.version), None)
    if copy is None:
        return PrivateCopy(release, companions_of(release, chosen))
    for wanted in chosen:
        if not set(store.matching(wanted)) & set(copy.companions):
            raise CacheError(f"transformers {release.version} is loaded without {wanted}; name that in its first pin")
    return copy


def _check(scope: Scope, copy: PrivateCopy) -> None:
    if PINS.get(scope, copy) is not copy:
        raise CacheError(f"{scope} is pinned to transformers {PINS[scope].release.version} already; it can have one")
    if scope.name == "accelerate":  # which any release imports, and which itself imports transformers in functions only
        return
    callers = {id(namespace) for namespace in running()}
    for namespace in filter(scope.holds, loaded()):
        if pinned_to(namespace) is not copy and (id(namespace) not in callers or _uses_transformers(namespace)):
            which = "" if namespace["__name__"] == scope.name else f" (its module {namespace['__name__']})"
            raise CacheError(
                f"cannot pin {scope}: it is already imported{which}, and would keep the transformers that it has; "
                "call kvcompat.pin before that import"
            )


def _uses_transformers(namespace: Namespace) -> bool:
    named = [value for value in namespace.values() if isinstance(value, ModuleType | type | FunctionType)]
    homes = (value.__name__ if isinstance(value, ModuleType) else value.__module__ for value in named)
    return any(str(home).partition(".")[0] == "transformers" for home in homes)


def _activate(copies: list[PrivateCopy], pins: dict[Scope, PrivateCopy]) -> None:
    if not COPIES:
        importlib_bootstrap.replace_import()
        when_imported("torch", pickles.adapt_torch_load)
        when_imported("multiprocessing.spawn", _pass_to_workers)
    for copy in copies:
        if copy.private("transformers") not in COPIES:
            _add(copy)
    PINS.update(pins)


def _add(copy: PrivateCopy) -> None:
    packages = (*copy.folders, REMOTE_CODE)
    COPIES.update(dict.fromkeys(map(copy.private, packages), copy))
    importlib_bootstrap.WATCHED.update(packages)
    sys.meta_path.insert(0, copy)
    sys.meta_path.append(MissingDependencies(copy))
    visits: dict[str, Callable[[ModuleType], None]] = {
        "transformers.cache_utils": lambda module: _guards().guard_caches(module),
        "transformers.generation.utils": lambda module: _guards().guard_models(module, "GenerationMixin", "generate"),
        "transformers.modeling_utils": lambda module: _guards().guard_models(module, "PreTrainedModel", "__call__"),
        "tokenizers.tokenizers": partial(pickles.rename_compiled_classes, copy),
    }
    for name, visit in visits.items():
        if copy.private(name) != name:
            when_imported(copy.private(name), visit)


def _guards() -> ModuleType:
    from kvcompat.downstream.beside import guards  # imports torch, which `import transformers` may not

    return guards


def _pass_to_workers(spawn: Any) -> None:
    """A spawned process reads this data before it imports the main module or anything that it is to run."""
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "kvcompat": _RepeatPins()}


class _RepeatPins:
    def __reduce__(self) -> tuple[Any, ...]:
        # The worker has no `sys.path` of ours yet, and may need it to find kvcompat.
        code = f"import pickle, sys; sys.path[:] = path; import {__name__} as m; m._activate(*pickle.loads(pins))"
        return exec, (code, {"path": sys.path, "pins": pickle.dumps((list(COPIES.values()), PINS))})
