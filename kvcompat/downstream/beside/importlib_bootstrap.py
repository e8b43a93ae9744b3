"""The `import` statement, which gives pinned code its own release and passes every other import on.

`warnings` skips the frames of a file with this name, so a warning at import still points at the importer.
"""

import builtins
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from kvcompat.downstream.beside import views
from kvcompat.downstream.beside.scopes import Namespace, pinned_to

WATCHED = set(views.PACKAGES)  # the packages that any release replaces


def replace_import() -> None:
    original = builtins.__import__

    def pinned_import(
        name: str,
        globals: Namespace | None = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        # C code passes an empty list, and then looks for the name that it asked for in `sys.modules`.
        if not level and isinstance(name, str) and name.partition(".")[0] in WATCHED and fromlist != []:
            copy = pinned_to(globals or sys._getframe(1).f_globals)
            if copy is not None:
                module = original(copy.private(name), globals, locals, fromlist, level)
                return views.view(copy, module) if name.partition(".")[0] in views.PACKAGES else module
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = pinned_import
