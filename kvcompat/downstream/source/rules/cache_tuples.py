"""A cache indexed, or unpacked layer by layer, as the tuple of pairs that it once was."""

import ast
import re
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    constant,
    last_name,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import Break, Rule, cache_break

WHOLE_CACHE = re.compile(r"past_key_values$")  # `past_key_value` is one layer's pair in models with tuple caches


def _is_pair(node: ast.expr) -> bool:
    return isinstance(node, ast.Tuple | ast.List) and len(node.elts) == 2


def _iterated_as_pairs(target: ast.expr, source: ast.expr) -> ast.expr | None:
    if isinstance(source, ast.Call) and last_name(source.func) == "enumerate" and source.args:
        return source.args[0] if isinstance(target, ast.Tuple) and target.elts and _is_pair(target.elts[-1]) else None
    return source if _is_pair(target) else None


def check(module: Module, caches: Caches) -> Iterator[Break]:
    def is_cache(node: ast.expr) -> bool:
        is_instance = not caches.library_of(node) and last_name(node) != "self"
        return is_instance and caches.may_be_stock(node, WHOLE_CACHE)

    if not module.uses_transformers and "forward" in module.defined:
        return  # a model in plain torch, which makes its own tuples
    for item in module.nodes(ast.Subscript):
        if isinstance(item.ctx, ast.Load) and not isinstance(constant(item.slice), str) and is_cache(item.value):
            yield cache_break(item, "a cache can no longer be indexed", since("5.0"), caches)
    loops: list[ast.For | ast.comprehension] = [*module.nodes(ast.For), *module.nodes(ast.comprehension)]
    for loop in loops:
        if (source := _iterated_as_pairs(loop.target, loop.iter)) and is_cache(source):
            yield cache_break(source, "iterating over a cache gives triples, not pairs", since("5.0"), caches)


RULE = Rule("KV202", "cache-tuples", check)
