"""`load`: open a saved cache."""

import os

import torch

import kvcompat
from kvcompat.adapters.arguments import checked_device
from kvcompat.caches import contents, files
from kvcompat.caches.base import CLASSES, Cache
from kvcompat.errors import CacheError


def cache_from(tree: contents.Tree) -> Cache:
    getattr(kvcompat, tree["class"], None)  # which imports its module
    return CLASSES[tree["class"]]._from_description(tree)


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> Cache:
    """Open a cache that `cache.save` wrote, on any release of transformers.

    Args:
        path: the file.
        device: where its tensors go; by default the CPU.

    Example:
        model.generate(**prompt, past_key_values=kvcompat.load("prompt.safetensors", model.device))
    """
    try:
        tree = files.read(path, checked_device(device or "cpu"))
        contents.check_allocation(tree)
        return cache_from(tree)
    except CacheError as error:
        raise CacheError(f"cannot load {path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CacheError(f"cannot load {path}: its description of the cache is corrupt ({error!r})") from error
