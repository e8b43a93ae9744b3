"""Adds `kvcompat.install()` or `kvcompat.pin(...)` to a file."""

import ast
import sys
from bisect import bisect_right
from itertools import accumulate

import libcst as cst

from kvcompat.downstream.source import text
from kvcompat.downstream.source.findings import Position
from kvcompat.downstream.source.module import Function, package
from kvcompat.downstream.source.rewrite.tree import parse
from kvcompat.errors import CacheError

_HARMLESS = {*sys.stdlib_module_names, "dotenv", "kvcompat"}


def _imports(node: ast.AST, library: str) -> bool:
    """Whether running the statement imports the library. A function's body does not run yet."""
    if isinstance(node, ast.Import):
        return any(package(alias.name) == library for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return not node.level and package(node.module or "") == library
    blocks = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return not isinstance(node, Function) and any(_imports(child, library) for child in blocks)


def _anchor(module: ast.Module, first_need: Position) -> int:
    """A line of the statement that `install()` goes above."""
    body = module.body
    index = next(
        index
        for index, statement in enumerate(body)
        if _imports(statement, "transformers") or first_need.line <= (statement.end_lineno or statement.lineno)
    )
    while index and isinstance(body[index - 1], Function | ast.ClassDef):
        index -= 1
    return body[index].lineno


def _may_reach_transformers(node: ast.AST) -> bool:
    """Whether the statement imports more than the standard library, then or later."""
    found = [each for each in ast.walk(node) if isinstance(each, ast.Import | ast.ImportFrom)]
    names = [alias.name for each in found if isinstance(each, ast.Import) for alias in each.names]
    names += ["." * each.level + (each.module or "") for each in found if isinstance(each, ast.ImportFrom)]
    return not isinstance(node, Function | ast.ClassDef) and any(package(name) not in _HARMLESS for name in names)


def _must_stay_first(module: ast.Module, line: int) -> bool:
    """Whether the line also holds the docstring or a `__future__` import."""
    head = [node for node in module.body if _imports(node, "__future__")]
    head += module.body[:1] if ast.get_docstring(module) is not None else []
    return any(line <= (node.end_lineno or node.lineno) for node in head)


def add_install(data: bytes, first_need: Position) -> bytes:
    module = text.parse(text.decode(data))
    line = _anchor(module, first_need)
    return data if _must_stay_first(module, line) else _insert(data, module, line, "kvcompat.install()")


def add_pin(data: bytes, release: str) -> bytes:
    """`pin` imports the release, so it goes as low as it can: settings such as `HF_HOME` stay ahead of it."""
    module = text.parse(text.decode(data))
    line = next((node.lineno for node in module.body if _may_reach_transformers(node)), sys.maxsize)
    if _must_stay_first(module, line):
        raise CacheError("its first import shares a line with the docstring or a __future__ import; part them")
    return _insert(data, module, line, f'kvcompat.pin("{release}", __name__)')


def _insert(data: bytes, module: ast.Module, line: int, code: str) -> bytes:
    """Put the call above that line, or at the end of a shorter file."""
    earlier = [node for node in module.body if isinstance(node, ast.Import) and node.lineno < line]
    has_import = any(alias.name == "kvcompat" and not alias.asname for node in earlier for alias in node.names)
    tree = parse(data)
    # libcst has one node for a line of several statements. Counting them spares its slow pass for positions.
    above = sum((node.end_lineno or node.lineno) < line for node in module.body)
    sizes = (len(node.body) if isinstance(node, cst.SimpleStatementLine) else 1 for node in tree.body)
    index = bisect_right(list(accumulate(sizes)), above)
    call = cst.SimpleStatementLine(
        [cst.Expr(cst.parse_expression(code))], [cst.EmptyLine()] * bool(index or not has_import)
    )
    added = [call]
    if not has_import:
        gap = [cst.EmptyLine()] if index else []
        added.insert(0, cst.SimpleStatementLine([cst.Import([cst.ImportAlias(cst.Name("kvcompat"))])], gap))
    if index == len(tree.body):
        return tree.with_changes(body=[*tree.body, *added], has_trailing_newline=True).bytes
    anchor = tree.body[index]
    if not anchor.leading_lines or anchor.leading_lines[0].comment:
        blank = [cst.EmptyLine()] * (2 if isinstance(anchor, cst.FunctionDef | cst.ClassDef) else 1)
        anchor = anchor.with_changes(leading_lines=[*blank, *anchor.leading_lines])
    return tree.with_changes(body=[*tree.body[:index], *added, anchor, *tree.body[index + 1 :]]).bytes
