"""A cache built with arguments that its constructor no longer takes, or reads in another order."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import PROVIDED, Caches
from kvcompat.downstream.source.module import (
    Module,
    constant,
    library_name,
)
from kvcompat.downstream.source.releases import Releases, since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def _fault(name: str, call: ast.Call) -> tuple[str, Releases] | None:
    keywords = {keyword.arg for keyword in call.keywords}
    if None in keywords or any(isinstance(arg, ast.Starred) for arg in call.args):
        return None
    if name == "Cache" and not call.args and not keywords:
        return "Cache() needs arguments", since("4.54")
    if name == "DynamicCache" and "num_hidden_layers" in keywords:
        return "DynamicCache no longer takes num_hidden_layers", since("4.50")
    has_third = len(call.args) > 2 and not isinstance(constant(call.args[2]), bool)  # a bool is `offloading`
    if name == "StaticCache" and (has_third or (len(call.args) == 2 and "max_cache_len" in keywords)):
        return "StaticCache no longer takes the batch size as its second argument", since("4.54")
    if name == "StaticCache" and "batch_size" in keywords:
        return "StaticCache does not take batch_size", since("4.51", "4.54")
    if name == "QuantizedCache" and ("cache_config" in keywords or (len(call.args) == 1 and not keywords)):
        return "QuantizedCache no longer takes a cache config", since("4.54")
    return None


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for call in module.nodes(ast.Call):
        name = library_name(module.resolve(call.func))
        if name in PROVIDED and (fault := _fault(name, call)):
            restored = name != "QuantizedCache"
            remedy = f"import {name} from kvcompat" + (f", or {INSTALL}" if restored else "")
            yield Break(call, *fault, remedy, caches.moves, restored)


RULE = Rule("KV203", "cache-constructor", check)
