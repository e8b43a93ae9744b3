"""The shipped models that are built like Llama, whose parts old code imports, subclasses and patches."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from kvcompat.downstream.patches import Patches

# Those that had one attention class per backend
_PREFIXES = {
    prefix.lower(): prefix
    for prefix in (
        *("Cohere", "Gemma", "Gemma2", "Glm", "Granite", "Llama", "Mistral", "Mixtral", "Olmo", "Olmo2", "Phi", "Phi3"),
        *("Qwen2", "Qwen2Moe", "StableLm", "Starcoder2", "GPTNeoX"),
    )
}
_MODULE = re.compile(r"transformers\.models\.(\w+)\.modeling_\1")


@dataclass(frozen=True)
class Family:
    module: Any
    prefix: str

    def part(self, suffix: str) -> Any:
        return getattr(self.module, self.prefix + suffix, None)


def _prefix(module_name: str) -> str | None:
    match = _MODULE.fullmatch(module_name)
    return _PREFIXES.get(match[1].replace("_", "")) if match else None


def is_built_like_llama(model_class: type) -> bool:
    return any(_prefix(base.__module__) for base in model_class.__mro__)


def each_family(patches: Patches, visit: Callable[[Family], None]) -> None:
    def visit_module(module: ModuleType) -> None:
        visit(Family(module, _prefix(module.__name__) or ""))

    patches.each_module(_prefix, visit_module)
