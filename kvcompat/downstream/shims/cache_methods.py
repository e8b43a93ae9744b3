"""The old methods and attributes, on the caches of transformers itself.

Those classes are extended in place and never replaced: models make them, test for them and pickle them by name.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import cache_utils

import kvcompat
from kvcompat.downstream.callers import third_party_caller, values_unpacked
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.stock_lists import seen_tokens, set_seen_tokens, tensor_list
from kvcompat.downstream.tuples import fill, to_cache, to_tuples


def _is_shipped(cache: Any) -> bool:
    return bool(type(cache).__module__ == cache_utils.__name__)


def _attribute(name: str, read: Any, write: Any = None) -> property:
    """A model's own subclass may have a plain attribute of the same name."""

    def getter(cache: Any) -> Any:
        return vars(cache)[name] if name in vars(cache) else read(cache)

    def setter(cache: Any, value: Any) -> None:
        if write is not None and _is_shipped(cache):
            write(cache, value)
        else:
            vars(cache)[name] = value

    return property(getter, setter)


def tensor_lists(patches: Patches) -> None:
    """`key_cache` and `value_cache` can be read, assigned and appended to, and `seen_tokens` counts."""
    for name, side in (("key_cache", 0), ("value_cache", 1)):
        view = partial(tensor_list, side=side)
        patches.set(cache_utils.Cache, name, _attribute(name, view, lambda c, new, view=view: view(c).replace(new)))
    patches.set(cache_utils.Cache, "_seen_tokens", _attribute("_seen_tokens", seen_tokens, set_seen_tokens))
    patches.set(cache_utils.Cache, "seen_tokens", _attribute("seen_tokens", lambda c: c._seen_tokens, set_seen_tokens))


def lengths(patches: Patches) -> None:
    """`get_usable_length` and `get_max_cache_shape` exist, and `get_max_length` is None when unbounded."""
    base = cache_utils.Cache
    native = getattr(base, "get_max_length", None)

    def limit(cache: Any, *args: Any, **kwargs: Any) -> int | None:
        cache = getattr(cache, "self_attention_cache", cache)
        if isinstance(cache, cache_utils.DynamicCache):  # sliding layers report their window, which is no limit
            return None
        length = native(cache, *args, **kwargs) if native else cache.get_max_cache_shape(*args, **kwargs)
        return None if length is None or length < 0 else int(length)

    def by_caller(original: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
        if third_party_caller() is None or args or kwargs:
            return original(cache, *args, **kwargs)
        if isinstance(getattr(cache, "self_attention_cache", cache), cache_utils.DynamicCache):
            return None
        return None if (length := original(cache)) == -1 else length

    for name in ("get_max_length", "get_max_cache_shape"):
        for cls in (base, cache_utils.EncoderDecoderCache):
            if name in vars(cls):
                patches.wrap(cls, name, by_caller)
        patches.add(base, name, limit)
    patches.add(base, "get_usable_length", _usable_length)


def _usable_length(cache: Any, new_seq_length: int, layer_idx: int = 0) -> int:
    held = int(cache.get_seq_length(layer_idx))
    limit = None if isinstance(cache, cache_utils.DynamicCache) else cache.get_max_length()
    return held if limit is None or limit < 0 else min(held, limit - new_seq_length)


def static_sizes(patches: Patches) -> None:
    """A static cache has `max_batch_size` and `max_cache_len`."""

    def init(original: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
        original(cache, *args, **kwargs)
        if kwargs.get("max_batch_size") is not None:
            cache.max_batch_size = kwargs["max_batch_size"]

    static = cache_utils.StaticCache
    patches.wrap(static, "__init__", init)
    patches.set(static, "max_batch_size", _attribute("max_batch_size", lambda cache: cache.batch_size))
    patches.set(static, "max_cache_len", _attribute("max_cache_len", lambda cache: cache.get_max_length()))


def batch_splits(patches: Patches) -> None:
    """`batch_split` and `from_batch_splits` exist."""

    def rebuilt(like: Any, layers: Any) -> Any:
        return to_cache(layers, isinstance(like, cache_utils.EncoderDecoderCache))

    def split(cache: Any, full_batch_size: int, split_size: int, num_hidden_layers: Any = None) -> list[Any]:
        layers, starts = to_tuples(cache) or (), range(0, full_batch_size, split_size)
        return [rebuilt(cache, [[t[row : row + split_size] for t in layer] for layer in layers]) for row in starts]

    def join(cls: type, splits: list[Any], num_hidden_layers: Any = None) -> Any:
        if issubclass(cls, cache_utils.EncoderDecoderCache):
            parts = ([each.self_attention_cache for each in splits], [each.cross_attention_cache for each in splits])
            return cls(*(join(cache_utils.DynamicCache, part) for part in parts))
        return to_cache(kvcompat.DynamicCache.from_batch_splits(splits).to_legacy_cache())

    for cls in (cache_utils.DynamicCache, cache_utils.EncoderDecoderCache):
        patches.add(cls, "batch_split", split)
        patches.add(cls, "from_batch_splits", classmethod(join))


def tuple_form(patches: Patches) -> None:
    """`from_legacy_cache`, `to_legacy_cache` and `cache[i]` exist, and iteration yields pairs."""
    dynamic, both = cache_utils.DynamicCache, cache_utils.EncoderDecoderCache
    patches.set(dynamic, "from_legacy_cache", classmethod(lambda c, past_key_values=None: fill(c(), past_key_values)))
    patches.set(both, "from_legacy_cache", classmethod(lambda _, past_key_values=None: to_cache(past_key_values, True)))
    patches.set(cache_utils.Cache, "__getitem__", _item)
    patches.set(cache_utils.Cache, "to_legacy_cache", _legacy)
    for cls in (dynamic, both):
        patches.wrap(cls, "__iter__", _iterate)


def _legacy(cache: Any) -> Any:
    slides = any(cache.is_sliding)
    return (to_tuples(cache) or ()) if slides else tuple(_item(cache, i) for i in range(_filled(cache)))


def _filled(cache: Any) -> int:
    return len(getattr(cache, "self_attention_cache", cache).key_cache)


def _item(cache: Any, index: int | slice) -> Any:
    if isinstance(index, slice):
        return tuple(_item(cache, i) for i in range(_filled(cache))[index])
    if not isinstance(cache, cache_utils.EncoderDecoderCache):
        return cache.key_cache[index], cache.value_cache[index]
    cross = cache.cross_attention_cache
    return cache.self_attention_cache[index] + (cross[index] if _filled(cross) else ())


def _iterate(original: Any, cache: Any) -> Iterator[tuple[torch.Tensor, ...]]:
    for item in original(cache):
        caller = third_party_caller()  # transformers needs the window that follows each pair
        if caller is None or values_unpacked(caller) == len(item) or len(item) not in (3, 6):
            yield item
        else:
            yield item[:2] + item[3:5]


def crop_to_length(patches: Patches) -> None:
    """A positive `crop` is the length to keep."""

    def crop(original: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
        if third_party_caller() is None or "tokens_to_remove" in kwargs:
            return original(cache, *args, **kwargs)
        (length,) = *args, *kwargs.values()
        excess = -length if length < 0 else max(int(cache.get_seq_length()) - length, 0)
        return original(cache, -excess if length else 0)

    for cls in (cache_utils.Cache, cache_utils.EncoderDecoderCache):
        patches.wrap(cls, "crop", crop)


def pickles(patches: Patches) -> None:
    """A cache pickled by an old release loads, and `torch.load(weights_only=True)` needs only the cache's class."""
    patches.set(cache_utils.DynamicCache, "__setstate__", _set_state)
    layers = [cls for name, cls in vars(cache_utils).items() if name.startswith("Dynamic") and name.endswith("Layer")]
    allowed: Any = torch.serialization.safe_globals(
        [c for c in layers if c not in torch.serialization.get_safe_globals()]
    )
    allowed.__enter__()
    patches.on_close(allowed.__exit__, None, None, None)


def _set_state(cache: Any, state: dict[str, Any]) -> None:
    if "layers" in state or "key_cache" not in state or not _is_shipped(cache):
        vars(cache).update(state)
        return
    cache.__init__()
    cache.key_cache, cache.value_cache = state["key_cache"], state["value_cache"]
    cache._seen_tokens = state.get("_seen_tokens", state.get("seen_tokens", cache.get_seq_length()))
