"""An attribute or a method that transformers' caches lost."""

import ast
import re
from collections.abc import Iterator

from kvcompat.downstream.source.caches import MODEL_CACHE, Caches
from kvcompat.downstream.source.module import (
    Module,
    last_name,
    methods,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import Break, Rule, cache_break

# No other library has these names, so any object that has them is taken for a cache.
DISTINCTIVE = {
    "get_usable_length": since("4.54"),
    "from_batch_splits": since("4.54"),
    "from_legacy_cache": since("5.0"),
    "to_legacy_cache": since("5.0"),
    "get_max_cache_shape": since("5.20"),
}
COMMON = {
    "get_max_length": since("4.49"),
    "seen_tokens": since("4.54"),
    "_seen_tokens": since("4.54"),
    "batch_split": since("4.54"),
    "key_cache": since("4.56"),
    "value_cache": since("4.56"),
    "max_batch_size": since("5.20"),
    "max_cache_len": since("5.20"),
}
LISTS = {"key_cache", "value_cache"}
LISTS_READ_ONLY = since("4.54")  # 4.54 and 4.55 have a view whose items can be read and set, and no more
SETTINGS = re.compile(r"config|args|param|option|setting", re.IGNORECASE)


def _own_attributes(module: Module, caches: Caches) -> set[str]:
    """Names that a class of this file which is not a transformers cache defines: a use may well be of that class."""
    found: set[str] = set()
    for cls in module.classes.values():
        if not caches.library_of(cls):
            found.update(methods(cls))
    for name in COMMON:
        stores = (node for node in module.attributes[name] if isinstance(node.ctx, ast.Store))
        if any(caches.maker(node.value) == "other" for node in stores):
            found.add(name)
    return found


def _is_on_cache(node: ast.Attribute, module: Module, caches: Caches, own: set[str]) -> bool:
    if caches.maker(node.value):
        is_own_state = last_name(node.value) == "self"  # the cache-subclass rule speaks for those
        return caches.maker(node.value) == "transformers" and not is_own_state
    if caches.may_be_stock(node.value, MODEL_CACHE):
        return True
    if node.attr in own or SETTINGS.search(last_name(node.value)):
        return False
    if node.attr in DISTINCTIVE or (node.attr in LISTS and module.uses_transformers):
        return True
    return (node.attr in LISTS or module.uses_transformers) and caches.may_be_stock(node.value)


def check(module: Module, caches: Caches) -> Iterator[Break]:
    own = _own_attributes(module, caches)
    for name, releases in (DISTINCTIVE | COMMON).items():
        for node in module.attributes[name]:
            if not _is_on_cache(node, module, caches, own):
                continue
            is_store = isinstance(node.ctx, ast.Store)
            if name == "get_max_length":
                message = "get_max_length is gone, and from 5.13 gives -1 for an unbounded cache where it gave None"
                yield cache_break(node, message, releases, caches, silent=True)
            elif name in LISTS and (is_store or isinstance(module.parents[node], ast.Attribute)):
                yield cache_break(node, f"{name} is no longer a list", LISTS_READ_ONLY, caches, silent=is_store)
            else:
                yield cache_break(node, f"a cache no longer has {name}", releases, caches, silent=is_store)


RULE = Rule("KV201", "cache-attribute", check)
