"""Tied weights declared as a list, and models that never call `post_init`, which now sets the tying up."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.models import model_classes
from kvcompat.downstream.source.module import (
    Module,
    last_name,
    library_name,
    mentions,
    methods,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def _skips_post_init(module: Module, cls: ast.ClassDef) -> bool:
    """Only a whole model counts: a shared base class has no `forward`, and leaves the call to its subclasses."""
    own = methods(cls)
    if "__init__" not in own or "forward" not in own:
        return False
    if not all(library_name(origin).endswith(("PreTrainedModel", "Mixin")) for origin in module.imported_bases(cls)):
        return False
    return all("post_init" not in mentions(known) for known in module.lineage(cls))


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for cls in model_classes(module):
        for statement in cls.body:
            if not (isinstance(statement, ast.Assign) and last_name(statement.targets[0]) == "_tied_weights_keys"):
                continue
            if isinstance(statement.value, ast.List | ast.Tuple) and statement.value.elts:
                message = "_tied_weights_keys must map each tied weight to its source"
                yield Break(statement, message, since("5.0"), INSTALL, restored=True)
        if _skips_post_init(module, cls):
            message = f"{cls.name} never calls post_init, which from_pretrained needs"
            yield Break(cls, message, since("5.0"), f"end __init__ with self.post_init(), or {INSTALL}", restored=True)


RULE = Rule("KV305", "tied-weights", check)
