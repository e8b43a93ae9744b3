"""A model that prepares its own inputs for `generate`, and expects what `generate` used to pass."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    mentions,
    parameters,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for function in module.nodes(ast.FunctionDef):
        if "prepare_inputs_for_generation" not in function.name or not module.uses_transformers:
            continue
        names = parameters(function)
        if "past_key_values" not in names or "cache" in names:
            continue
        used = mentions(function)
        if "cache_position" in names and "cache_position" in used and "super" not in used:
            message, releases = "generate no longer passes cache_position, nor from 5.24 past_key_values", since("5.4")
        else:
            message, releases = "generate no longer passes past_key_values, so the cache goes unused", since("5.24")
        if "super" not in used and "position_ids" in used and "cache_position" not in names:
            message = "generate passes position_ids of its own, and from 5.24 no past_key_values"
            releases = since("5.2")
        yield Break(function, message, releases, INSTALL, restored=True, silent=True)


RULE = Rule("KV302", "generation-inputs", check)
