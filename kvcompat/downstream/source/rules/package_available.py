"""`_is_package_available(name)` used as a bool. It now returns a pair, which is always true."""

import ast
import re
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.findings import TakeAvailability
from kvcompat.downstream.source.module import (
    Module,
    constant,
    last_name,
    library_name,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import Break, Rule

PREDICATE = re.compile(r"^_*(is|has)_|available")
TESTS = ast.If | ast.IfExp | ast.While | ast.Assert | ast.BoolOp | ast.UnaryOp | ast.comprehension


def _is_taken_apart(module: Module, node: ast.AST) -> bool:
    parent = module.parents[node]
    if isinstance(parent, ast.Assign):
        return any(isinstance(target, ast.Tuple | ast.List) for target in parent.targets)
    if isinstance(parent, ast.Call):
        return last_name(parent.func) in ("isinstance", "type", "len")
    return isinstance(parent, ast.Subscript | ast.Starred)


def _holds_pair(module: Module, variable: str) -> bool:
    uses: list[ast.Name | ast.Attribute] = [*module.names[variable], *module.attributes[variable]]
    return any(isinstance(use.ctx, ast.Load) and _is_taken_apart(module, use) for use in uses)


def _expects_pair(module: Module, call: ast.Call) -> bool:
    parent = module.parents[call]
    targets: list[ast.expr] = []
    if isinstance(parent, ast.Assign):
        targets = parent.targets
    elif isinstance(parent, ast.AnnAssign | ast.NamedExpr):
        targets = [parent.target]
    return _is_taken_apart(module, call) or any(module.once(_holds_pair, last_name(target)) for target in targets)


def _is_certainly_bool(module: Module, call: ast.Call) -> bool:
    """A result that is returned or passed on may reach code, out of sight, that was written for the pair."""
    parent = module.parents[call]
    if isinstance(parent, ast.Return):
        function = module.scope(call)
        return isinstance(function, ast.FunctionDef) and (
            last_name(function.returns or function) == "bool" or bool(PREDICATE.search(function.name))
        )
    if isinstance(parent, ast.Call):
        return last_name(parent.func) in ("bool", "skipIf", "skipUnless", "skipif")
    return isinstance(parent, TESTS | ast.Assign | ast.AnnAssign | ast.NamedExpr)


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for call in module.nodes(ast.Call):
        if library_name(module.resolve(call.func)) != "_is_package_available" or _expects_pair(module, call):
            continue
        given = [*call.args, *call.keywords]
        flag = given[1] if len(given) == 2 else None
        is_plain = (
            len(given) == 1 and not isinstance(given[0], ast.Starred) and getattr(given[0], "arg", "") is not None
        )
        if is_plain or (flag and constant(flag.value if isinstance(flag, ast.keyword) else flag) is False):
            yield Break(
                call,
                "_is_package_available returns a pair, which is always true",
                since("5.3"),
                "write _is_package_available(name, return_version=True)[0]",
                (TakeAvailability(module.end(call)),) if is_plain and _is_certainly_bool(module, call) else (),
                silent=True,
            )


RULE = Rule("KV103", "package-available", check)
