"""Adds `kvcompat.install()` to a file."""

import ast
from bisect import bisect_right
from itertools import accumulate

import libcst as cst

from kvcompat.downstream.source import text
from kvcompat.downstream.source.findings import Position
from kvcompat.downstream.source.module import Function, package
from kvcompat.downstream.source.rewrite.tree import parse


def _imports(node: ast.AST, library: str) -> bool:
    """Whether running the statement imports the library. A function's body does not run yet."""
    if isinstance(node, ast.Import):
        return any(package(alias.name) == library for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return not node.level and package(node.module or "") == library
    blocks = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return not isinstance(node, Function) and any(_imports(child, library) for child in blocks)


def _anchor(module: ast.Module, first_need: Position) -> tuple[int, bool]:
    """A line of the statement that the call goes above, and whether `import kvcompat` has run by then.

    `install()` imports transformers, so it goes no higher than it must: settings such as `HF_HOME` stay ahead of it.
    """
    body = module.body
    index = next(
        index
        for index, statement in enumerate(body)
        if _imports(statement, "transformers") or first_need.line <= (statement.end_lineno or statement.lineno)
    )
    while index and isinstance(body[index - 1], Function | ast.ClassDef):
        index -= 1
    line = body[index].lineno
    earlier = [node for node in body[:index] if isinstance(node, ast.Import) and node.lineno < line]
    return line, any(alias.name == "kvcompat" and not alias.asname for node in earlier for alias in node.names)


def _must_stay_first(module: ast.Module, line: int) -> bool:
    """Whether the line also holds the docstring or a `__future__` import."""
    head = [node for node in module.body if _imports(node, "__future__")]
    head += module.body[:1] if ast.get_docstring(module) is not None else []
    return any(line <= (node.end_lineno or node.lineno) for node in head)


def add_install(data: bytes, first_need: Position) -> bytes:
    module = text.parse(text.decode(data))
    line, has_import = _anchor(module, first_need)
    if _must_stay_first(module, line):
        return data
    tree = parse(data)
    # libcst has one node for a line of several statements. Counting them spares its slow pass for positions.
    above = sum((node.end_lineno or node.lineno) < line for node in module.body)
    sizes = (len(node.body) if isinstance(node, cst.SimpleStatementLine) else 1 for node in tree.body)
    index = bisect_right(list(accumulate(sizes)), above)
    anchor = tree.body[index]
    call = cst.SimpleStatementLine(
        [cst.Expr(cst.parse_expression("kvcompat.install()"))], [cst.EmptyLine()] * bool(index or not has_import)
    )
    added = [call]
    if not has_import:
        gap = [cst.EmptyLine()] if index else []
        added.insert(0, cst.SimpleStatementLine([cst.Import([cst.ImportAlias(cst.Name("kvcompat"))])], gap))
    if not anchor.leading_lines or anchor.leading_lines[0].comment:
        blank = [cst.EmptyLine()] * (2 if isinstance(anchor, cst.FunctionDef | cst.ClassDef) else 1)
        anchor = anchor.with_changes(leading_lines=[*blank, *anchor.leading_lines])
    return tree.with_changes(body=[*tree.body[:index], *added, anchor, *tree.body[index + 1 :]]).bytes
