"""A name or a module that transformers no longer has."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import PROVIDED, Caches
from kvcompat.downstream.source.findings import Edit, MoveImport
from kvcompat.downstream.source.module import (
    Located,
    Module,
    package,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.removed_names import MODULE_ITSELF, removals
from kvcompat.downstream.source.restored import is_importable, is_restored
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule

SINK_RAISES = since("4.53")  # the name outlives the class, whose constructor raises until 5.0 removes it


def _uses(module: Module) -> Iterator[tuple[Located, str, bool]]:
    """Each use of a name in transformers, with its dotted origin, and whether a `from` import makes it."""
    for statement in module.nodes(ast.ImportFrom):
        if not statement.level and package(statement.module or "") == "transformers":
            yield from ((alias, f"{statement.module}.{alias.name}", True) for alias in statement.names)
    for plain in module.nodes(ast.Import):
        yield from ((alias, alias.name, False) for alias in plain.names)
    for attribute in module.nodes(ast.Attribute):
        if isinstance(attribute.ctx, ast.Load) and package(origin := module.resolve(attribute)) == "transformers":
            yield attribute, origin, False


def _is_called(module: Module, origin: str) -> bool:
    return any(module.resolve(call.func) == origin for call in module.nodes(ast.Call))


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for node, origin, is_from_import in _uses(module):
        parent, _, name = origin.rpartition(".")
        removal = removals().get((parent, name)) or removals().get((origin, MODULE_ITSELF))
        if removal is None or name == "*":
            continue
        restored = is_restored(origin)
        releases = SINK_RAISES if name == "SinkCache" else removal.releases
        edits: tuple[Edit, ...] = ()
        if removal.home:
            remedy = f"import it from {removal.home}"
            edits = (MoveImport(module.start(node), removal.home),) if is_from_import else ()
        elif name in PROVIDED:
            remedy = "import it from kvcompat" + (f", or {INSTALL}" if restored else "")
            edits = caches.moves
        elif is_importable(origin) and not module.once(_is_called, origin):
            remedy, restored = f"remove the use, or {INSTALL}", True
        else:
            remedy = INSTALL if restored else "remove the use, or copy the definition from the last release that has it"
        yield Break(node, f"{origin} is gone", releases, remedy, edits, restored)


RULE = Rule("KV101", "removed-import", check)
