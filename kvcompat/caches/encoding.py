"""Split nested data into JSON and a list of tensors, and put it together again."""

from collections import defaultdict
from typing import Any, TypeAlias

import torch
from torch import Tensor

from kvcompat.errors import CacheError

Tree: TypeAlias = dict[str, Any]
"""JSON values and tensors, nested in dicts and lists."""


def split(tree: Any) -> tuple[Any, list[Tensor]]:
    tensors: list[Tensor] = []

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors.append(value)
            return {"$tensor": len(tensors) - 1}
        if type(value) is dict and all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: outline(item) for key, item in value.items()}
        if isinstance(value, dict):  # in transformers' own layers
            return {"$lists" if isinstance(value, defaultdict) else "$items": outline(list(value.items()))}
        if isinstance(value, list | tuple):
            return [outline(item) for item in value]
        if isinstance(value, torch.dtype | torch.device):
            return {f"${type(value).__name__}": str(value).removeprefix("torch.")}
        if value is None or isinstance(value, int | float | str):
            return value
        what = "a scorer of your own, until it has compressed" if callable(value) else f"a {type(value).__name__}"
        raise CacheError(f"a cache cannot be saved or exported while it holds {what}")

    return outline(tree), tensors


def merge(outline: Any, tensors: list[Any], device: torch.device | None = None) -> Any:
    """`device` replaces the devices that the outline names."""
    if isinstance(outline, list):
        return [merge(item, tensors, device) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "$tensor" in outline:
        return tensors[outline["$tensor"]]
    if "$device" in outline:
        return device or torch.device(outline["$device"])
    if "$dtype" in outline:
        return {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}[
            f"torch.{outline['$dtype']}"
        ]
    if "$items" in outline:
        return dict(merge(outline["$items"], tensors, device))
    if "$lists" in outline:
        return defaultdict(list, merge(outline["$lists"], tensors, device))
    return {key: merge(item, tensors, device) for key, item in outline.items()}
