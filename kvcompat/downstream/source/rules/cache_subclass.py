"""A subclass of a transformers cache that was written before caches had layers."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    library_name,
    mentions,
    methods,
    parameters,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule

LAYERS_API = {"layers", "layer_class_to_replicate", "layer_classes"}
LIST_API = {"key_cache", "value_cache", "_seen_tokens", "seen_tokens"}


def _knows_layers(cls: ast.ClassDef) -> bool:
    return bool(LAYERS_API & (mentions(cls) | {node.arg for node in ast.walk(cls) if isinstance(node, ast.keyword)}))


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for cls in module.nodes(ast.ClassDef):
        stock = [base for base in cls.bases if module.resolve(base) and caches.library_of(base) == "transformers"]
        if not stock or _knows_layers(cls):
            continue
        if library_name(module.resolve(stock[0])) == "Cache" or LIST_API & mentions(cls):
            message, releases = f"{cls.name} keeps its state in the way of the list API", since("4.54")
        elif "update" in methods(cls) and "cache_kwargs" in parameters(methods(cls)["update"]):
            message, releases = f"models no longer pass cache_kwargs to {cls.name}.update", since("5.4")
        else:
            continue
        yield Break(
            cls, message, releases, f"derive it from kvcompat's class, or {INSTALL}", caches.moves, restored=True
        )


RULE = Rule("KV204", "cache-subclass", check)
