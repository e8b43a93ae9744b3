"""Gives a model the same random weights on every release, though each draws them in an order of its own.

Each model takes a seed from the program's, and each of its modules one from that and its name.
"""

import zlib
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from kvcompat.downstream.patches import Patches


def _derived(seed: int, purpose: str) -> int:
    return zlib.crc32(f"{seed} {purpose}".encode())


def _rewind() -> None:
    """Forget how many numbers the release has drawn."""
    torch.manual_seed(torch.initial_seed())


def seed_initialisation(patches: Patches) -> None:
    seeds: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
    names: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()

    def construct(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        seeds[model] = _derived(torch.initial_seed(), "next model")
        torch.manual_seed(seeds[model])

    def initialise(original: Any, model: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in names.get(model, ()):
            names[model] = {id(each): name for name, each in model.named_modules()}
        current = torch.initial_seed()
        torch.manual_seed(_derived(seeds.get(model, current), names[model].get(id(module), "")))
        try:
            return original(model, module, *args, **kwargs)
        finally:
            torch.manual_seed(current)

    def load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = original(*args, **kwargs)
        _rewind()
        return model

    patches.wrap(PreTrainedModel, "__init__", construct)
    patches.wrap(PreTrainedModel, "_initialize_weights", initialise)
    patches.wrap(PreTrainedModel, "from_pretrained", load)
