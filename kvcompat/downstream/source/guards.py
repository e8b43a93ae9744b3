"""Recognises code that already allows for the release: a fallback import, a version check, a `hasattr` probe."""

import ast
import re

from kvcompat.downstream.source.module import Module, constant, last_name, mentions

CAUGHT = {"ImportError", "ModuleNotFoundError", "AttributeError"}
CAUGHT_BROADLY = {"Exception", "BaseException"}
RELEASE_TEST = re.compile(r"transformers.*(version|v?\d|at_least)|(hf|tf)_version|version.*transformers", re.IGNORECASE)
PROBED = {"layers", "key_cache", "value_cache"}


class Guards:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._tests: dict[ast.AST, bool] = {}
        self._probes = {
            (module.scope(call), probed)
            for call in module.nodes(ast.Call)
            if last_name(call.func) == "hasattr" and len(call.args) == 2
            if isinstance(probed := constant(call.args[1]), str)
        }

    def cover(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            scope = self._module.scope(node)
            if any((scope, name) in self._probes for name in (PROBED if node.attr in PROBED else {node.attr})):
                return True
        is_import = isinstance(node, ast.alias)
        inner = node
        for outer in self._module.ancestors(node):
            if isinstance(outer, ast.Try) and _falls_back(outer, inner, is_import):
                return True
            if isinstance(outer, ast.If | ast.IfExp) and inner is not outer.test and self._checks_release(outer.test):
                return True
            if is_import and isinstance(outer, ast.If) and last_name(outer.test) == "TYPE_CHECKING":
                return inner not in outer.orelse
            inner = outer
        return False

    def _checks_release(self, test: ast.expr) -> bool:
        if test not in self._tests:
            self._tests[test] = any(
                self._module.resolve(node) == "transformers.__version__" or RELEASE_TEST.search(last_name(node))
                for node in ast.walk(test)
            ) or {"version", "transformers"} <= mentions(test)
        return self._tests[test]


def _falls_back(statement: ast.Try, inner: ast.AST, is_import: bool) -> bool:
    """`except Exception` counts for imports only: around other code it hides the break and mends nothing."""
    if inner not in statement.body:
        return False
    caught = CAUGHT | CAUGHT_BROADLY if is_import else CAUGHT
    return any(
        (bool(mentions(handler.type) & caught) if handler.type else is_import)
        and not isinstance(handler.body[-1], ast.Raise)
        for handler in statement.handlers
    )
