"""A model that counts on inheriting `generate` from `PreTrainedModel`."""

from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.models import model_classes
from kvcompat.downstream.source.module import (
    Module,
    library_name,
    methods,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for cls in model_classes(module):
        bases = [library_name(origin) for origin in module.imported_bases(cls)]
        # Any other imported base may bring the mixin with it.
        if "prepare_inputs_for_generation" in methods(cls) and all(base.endswith("PreTrainedModel") for base in bases):
            message = f"{cls.name} no longer inherits generate"
            yield Break(cls, message, since("4.52"), f"add GenerationMixin to its bases, or {INSTALL}", restored=True)


RULE = Rule("KV301", "generation-mixin", check)
