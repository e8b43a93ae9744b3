"""`install()` and `uninstall()`: switch on the shims that the installed release needs."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack

from kvcompat.adapters.release import within
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.shims import SHIMS, Shim

_lock = threading.RLock()
_active: list[Patches] = []


def apply(shims: Iterable[Shim]) -> Patches:
    """Apply those of `shims` that concern the installed release: all of them or, after an error, none."""
    patches = Patches()
    try:
        for shim in shims:
            if within(shim.since, shim.before):
                shim.apply(patches)
    except BaseException:
        patches.close()
        raise
    return patches


def install() -> AbstractContextManager[object]:
    """Restore, in this process, the API of transformers that old code was written for.

    Call it before the old code is imported. A second call does nothing. As a context manager it leaves the process
    as it found it, so a `with` block inside an installation does not end that installation.
    """
    scope = ExitStack()
    with _lock:
        if not _active:
            _active.append(apply(SHIMS))
            scope.callback(uninstall)
    return scope


def uninstall() -> None:
    """Undo `install()`. Names that old code has imported stay bound in its modules."""
    with _lock:
        while _active:
            _active.pop().close()
