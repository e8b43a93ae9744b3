"""Rotary settings read from a config in the form that `rope_parameters` replaced."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    constant,
    last_name,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def _expects_old_form(module: Module, node: ast.Attribute) -> bool:
    parent = module.parents[node]
    if isinstance(parent, ast.Compare):
        return constant(parent.comparators[0]) is None
    return isinstance(parent, ast.If | ast.IfExp) and parent.test is node


def check(module: Module, caches: Caches) -> Iterator[Break]:
    def reads(name: str) -> list[ast.Attribute]:
        on_config = (node for node in module.attributes[name] if last_name(node.value).endswith("config"))
        return [node for node in on_config if isinstance(node.ctx, ast.Load)]

    if not module.uses_transformers or module.attributes["rope_parameters"]:
        return
    for node in reads("rope_scaling"):
        if _expects_old_form(module, node):
            message = "rope_scaling is a dict even without scaling"
            yield Break(node, message, since("5.0"), INSTALL, restored=True, silent=True)
    # A config class of the user's own keeps the attribute, so this counts only next to a built-in model.
    if any(origin.startswith("transformers.models.") for origin in module.imports.values()):
        for node in reads("rope_theta"):
            yield Break(node, "rope_theta moved into rope_parameters", since("5.0"), INSTALL, restored=True)


RULE = Rule("KV306", "rope-config", check)
