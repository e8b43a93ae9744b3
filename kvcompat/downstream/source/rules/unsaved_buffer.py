"""A buffer that is not in the checkpoint, such as a rotary table: `from_pretrained` leaves it uninitialised."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.models import model_classes
from kvcompat.downstream.source.module import (
    Module,
    constant,
    mentions,
    methods,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule


def _is_refilled(module: Module, cls: ast.ClassDef) -> bool:
    """transformers itself refills a rotary embedding that is written like its own."""
    needed = {"original_inv_freq", "compute_default_rope_parameters"}
    return "RotaryEmbedding" in cls.name and needed <= {*mentions(cls), *methods(cls)}


def check(module: Module, caches: Caches) -> Iterator[Break]:
    if not model_classes(module):
        return
    initialisers = [function for function in module.nodes(ast.FunctionDef) if function.name == "_init_weights"]
    initialised = set().union(*map(mentions, initialisers))
    for method in module.attributes["register_buffer"]:
        call = module.parents[method]
        if not (isinstance(call, ast.Call) and call.args):
            continue
        flags = [*call.args[2:], *(keyword.value for keyword in call.keywords if keyword.arg == "persistent")]
        name, owner = constant(call.args[0]), module.owner(call)
        if [constant(flag) for flag in flags] != [False] or name in initialised:
            continue
        if owner is None or module.once(_is_refilled, owner):
            continue
        subject = f"the buffer {name!r}" if isinstance(name, str) else "this buffer"
        message = f"from_pretrained leaves {subject} uninitialised"
        yield Break(call, message, since("5.0"), f"fill it in _init_weights, or {INSTALL}", restored=True, silent=True)


RULE = Rule("KV304", "unsaved-buffer", check)
