"""A replacement for the `forward` of a built-in attention module, written for an older way of calling it."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    library_name,
    parameters,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def _replaces_built_in(module: Module, function: ast.FunctionDef) -> bool:
    parent = module.parents[function]
    if not isinstance(parent, ast.ClassDef):
        return module.uses_transformers and "self" in parameters(function)
    bases = [origin for origin in module.imported_bases(parent) if origin.startswith("transformers.models.")]
    return function.name == "forward" and any("Attention" in library_name(origin) for origin in bases)


def _returns_three(function: ast.FunctionDef) -> bool:
    values = (node.value for node in ast.walk(function) if isinstance(node, ast.Return))
    return any(isinstance(value, ast.Tuple) and len(value.elts) == 3 for value in values)


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for function in module.nodes(ast.FunctionDef):
        names = parameters(function)
        if "hidden_states" not in names or "cache" in names or not _replaces_built_in(module, function):
            continue
        if "past_key_values" in names:
            message, releases = "attention gets its cache as cache=, not past_key_values=", since("5.24")
        elif "past_key_value" not in names:
            continue
        elif _returns_three(function):
            message, releases = "attention must return two values, and from 4.56 gets no past_key_value", since("4.48")
        else:
            message, releases = "attention no longer gets its cache as past_key_value=", since("4.56")
        yield Break(function, message, releases, INSTALL, restored=True, silent=True)


RULE = Rule("KV307", "attention-forward", check)
