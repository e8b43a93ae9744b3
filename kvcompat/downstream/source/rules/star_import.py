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
from kvcompat.downstream.source.rules.rule import Break, Rule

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
    stars = [
        (statement.names[0], removal.releases)
        for statement in module.nodes(ast.ImportFrom)
        if statement.names[0].name == "*" and not statement.level
        if (removal := removals().get((statement.module or "", "*")))
    ]
    if stars and (names := _unbound(module)):
        listed = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
        message = f"the star import brings only the public models, and this file also uses {listed}"
        yield from (Break(star, message, releases, "import each name explicitly") for star, releases in stars)


RULE = Rule("KV102", "star-import", check)
