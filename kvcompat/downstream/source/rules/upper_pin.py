"""An upper pin on transformers in Python code: a list of requirements, or a call of `require_version`."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    last_name,
)
from kvcompat.downstream.source.pins import CODE, REMEDY, pin_in_requirement
from kvcompat.downstream.source.rules.rule import Break, Rule


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for node in module.nodes(ast.Constant):
        parent = module.parents[node]
        is_checked = isinstance(parent, ast.Call) and last_name(parent.func).startswith("require_version")
        if isinstance(node.value, str) and (is_checked or isinstance(parent, ast.List | ast.Tuple | ast.keyword)):
            pin = pin_in_requirement(node.value)
            if pin:
                yield Break(node, pin.message, pin.releases, REMEDY)


RULE = Rule(CODE, "upper-pin", check)
