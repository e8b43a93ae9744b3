"""The model classes of a file."""

import ast

from kvcompat.downstream.source.module import Module, library_name

MODEL_BASES = ("Model", "ForCausalLM", "ForConditionalGeneration")


def model_classes(module: Module) -> list[ast.ClassDef]:
    """The classes that derive from a model of transformers, directly or through other classes of the file."""
    return [
        cls
        for cls in module.nodes(ast.ClassDef)
        if any(library_name(origin).endswith(MODEL_BASES) for origin in module.imported_bases(cls))
    ]
