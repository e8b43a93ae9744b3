"""A model that prepares its own inputs for `generate`, and expects what `generate` used to pass."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import Module, library_name, mentions, parameters
from kvcompat.downstream.source.releases import Releases, since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def _keeps_tuples(module: Module, function: ast.FunctionDef) -> bool:
    """A model with no built-in model behind it, in a file that imports no cache class."""
    owner = module.owner(function)
    return (
        owner is not None
        and bool(bases := module.imported_bases(owner))
        and all(library_name(origin) in ("PreTrainedModel", "GenerationMixin") for origin in bases)
        and not any(origin.endswith("Cache") for origin in module.imports.values())
    )


def _first_fault(module: Module, function: ast.FunctionDef) -> tuple[str, Releases]:
    used = mentions(function)
    if _keeps_tuples(module, function):
        releases = since("4.54", "5.0", "5.1")  # 5.0 alone leaves the first cache to the model
        return "generate starts with an empty Cache, where this model expects None or tuples", releases
    if "super" not in used and "cache_position" in used & parameters(function):
        return "generate no longer passes cache_position, nor from 5.24 past_key_values", since("5.4")
    if "super" not in used and "position_ids" in used:
        return "generate passes position_ids of its own, and from 5.24 no past_key_values", since("5.2")
    return "generate no longer passes past_key_values, so the cache goes unused", since("5.24")


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for function in module.nodes(ast.FunctionDef):
        if "prepare_inputs_for_generation" in function.name and module.uses_transformers:
            names = parameters(function)
            if "past_key_values" in names and "cache" not in names:
                yield Break(function, *_first_fault(module, function), INSTALL, restored=True, silent=True)


RULE = Rule("KV302", "generation-inputs", check)
