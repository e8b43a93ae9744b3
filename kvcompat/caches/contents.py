"""A whole cache as plain data, and back. docs/file-format.md describes this tree."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kvcompat.adapters.foreign import Foreign, store_of
from kvcompat.adapters.layer import Layer
from kvcompat.adapters.plan import Planned
from kvcompat.errors import CacheError
from kvcompat.storage.base import State, Store

if TYPE_CHECKING:
    from kvcompat.caches.base import Cache

KINDS: dict[str, Any] = {}
"""Our cache classes by name. Importing a class's module puts it here."""


def _window(store: Store) -> int | None:
    return getattr(store, "reach", None) or store.window


def layers_of(cache: "Cache", contents: Callable[[Store], State] = lambda store: store.state()) -> State:
    """The kind of cache and what its layers hold."""
    kind = next(each.__name__ for each in type(cache).__mro__ if KINDS.get(each.__name__) is each)
    if kind == "EncoderDecoderCache":
        return {"class": kind}
    if cache._trouble:
        raise CacheError(cache._trouble)
    blanks = [None if each.foreign is None else Foreign(each.foreign).state() for each in cache._plan]
    layers = [
        {"window": _window(store), "foreign": isinstance(store, Foreign), "contents": contents(store)}
        for store in map(store_of, cache.layers)
    ]
    return {"class": kind, "settings": cache._settings(), "planned": blanks, "layers": layers}


def with_layers(state: State) -> "Cache":
    cache: Cache = KINDS[state["class"]].__new__(KINDS[state["class"]])
    cache._configure(state["settings"])
    cache._plan = tuple(
        Planned(layer["window"], blank and _foreign(blank).layer)
        for layer, blank in zip(state["layers"], state["planned"], strict=False)
    )
    for layer in state["layers"]:
        if layer["foreign"]:
            cache.layers.append(_foreign(layer["contents"]).layer)
        else:
            store = cache._new_store(layer["window"])
            store.load(layer["contents"])
            cache.layers.append(Layer(store))
    return cache


def _foreign(state: State) -> Foreign:
    store = Foreign.blank(state)
    store.load(state)
    return store


def state_of(cache: Any) -> State:
    state = layers_of(cache)
    if state["class"] == "EncoderDecoderCache":
        return {**state, "self": state_of(cache.self_attention_cache), "cross": state_of(cache.cross_attention_cache)}
    return {**state, "history": cache._synced_history().state(), **cache._passes.state()}


def cache_from(state: State) -> "Cache":
    if state["class"] == "EncoderDecoderCache":
        pair: Cache = KINDS[state["class"]](cache_from(state["self"]), cache_from(state["cross"]))
        return pair
    cache = with_layers(state)
    cache._history.load(state["history"])
    cache._passes.load(state)
    cache._loaded_layers = len(cache.layers) if cache else 0
    return cache
