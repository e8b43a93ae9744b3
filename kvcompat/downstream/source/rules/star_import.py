"""A star import from a modelling file, which brings only the public classes once the file has `__all__`."""

import ast
import builtins
import re
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
)
from kvcompat.downstream.source.removed_names import removals
from kvcompat.downstream.source.restored import is_restored
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule

PUBLIC = re.compile(r"[A-Z]\w*(Model|For[A-Z]\w+)|__\w+__")


def _unbound(module: Module) -> list[str]:
    bound = {*dir(builtins), *module.imports, *module.defined, *(arg.arg for arg in module.nodes(ast.arg))}
    bound.update(node.name for node in module.nodes(ast.AsyncFunctionDef))
    bound.update(node.name or "" for node in module.nodes(ast.ExceptHandler))
    return sorted(
        name
        for name, uses in module.names.items()
        if name not in bound and not PUBLIC.fullmatch(name)
        if uses and all(isinstance(use.ctx, ast.Load) for use in uses)
    )


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for statement in module.nodes(ast.ImportFrom):
        removal = removals().get((statement.module or "", statement.names[0].name))
        if removal and not statement.level and statement.names[0].name == "*" and (names := _unbound(module)):
            listed = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
            message = f"the star import brings only the public models, and this file also uses {listed}"
            restored = is_restored(f"{statement.module}.*")
            remedy = "import each name explicitly" + (f", or {INSTALL}" if restored else "")
            yield Break(statement.names[0], message, removal.releases, remedy, restored=restored)


RULE = Rule("KV102", "star-import", check)
