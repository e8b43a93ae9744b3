"""`install()` and `uninstall()`: switch on the shims that the installed release needs."""

import sys
import threading
import traceback
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType

from kvcompat.downstream.import_hook import AfterImport

_lock = threading.RLock()
_active: list[ExitStack] = []


def install() -> AbstractContextManager[object]:
    """Restore, in this process, the API of transformers that old code was written for.

    Call it before the old code is imported. It does not import transformers: the shims go in when something else
    does, so settings such as `HF_HOME` may follow the call. A second call does nothing. As a context manager it leaves
    the process as it found it, so a `with` block inside an installation does not end that installation.
    """
    scope = ExitStack()
    with _lock:
        if not _active:
            undo = ExitStack()
            (_apply if "transformers" in sys.modules else _apply_later)(undo)
            _active.append(undo)
            scope.callback(uninstall)
    return scope


def uninstall() -> None:
    """Undo `install()`. Names that old code has imported stay bound in its modules."""
    with _lock:
        while _active:
            _active.pop().close()


def _apply(undo: ExitStack) -> None:
    from kvcompat.downstream.shims.registry import SHIMS, apply

    undo.callback(apply(SHIMS).close)


def _apply_later(undo: ExitStack) -> None:
    def visit(module: ModuleType) -> None:
        # The shims import kvcompat's caches, so they wait for the end of an import of those that is under way.
        importing = (frame.f_globals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
        if "transformers" in sys.modules and not any(_is_ours(str(each.get("__name__"))) for each in importing):
            with _lock:
                if hook in sys.meta_path:
                    undo.close()
                    _apply(undo)

    hook = AfterImport(lambda name: name == "transformers" or _is_ours(name), visit)
    sys.meta_path.insert(0, hook)
    undo.callback(sys.meta_path.remove, hook)


def _is_ours(module: str) -> bool:
    return module.startswith("kvcompat.")
