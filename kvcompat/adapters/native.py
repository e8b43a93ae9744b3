"""`NativeLayer`: a layer that stays transformers' own, such as linear attention's, with the operations of ours."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from kvcompat.adapters import upstream
from kvcompat.adapters.upstream import StockCache, StockLayer
from kvcompat.errors import CacheError
from kvcompat.storage.tail import Commit
from kvcompat.storage.tensors import Rows, bytes_of

STATES = ("conv_states", "recurrent_states")
"""What a linear-attention layer carries from one pass to the next."""


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = map_tensors(item, change)
        return twin
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict | list | tuple):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class NativeLayer:
    """For `nbytes` and `snapshot` it can also wrap a whole cache of transformers'."""

    def __init__(self, layer: StockLayer) -> None:
        self.layer = layer

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in tensors_in(vars(self.layer)) if tensor.ndim > 1]

    @property
    def attends(self) -> bool:
        return isinstance(self.layer, upstream.AttentionLayer)

    @property
    def seen(self) -> int:
        seen: int = self.layer.get_seq_length() if hasattr(self.layer, "get_seq_length") else 0
        return seen if torch.compiler.is_compiling() else int(seen)

    @property
    def rows(self) -> int:
        return max((len(tensor) for tensor in self._tensors()), default=0)

    @property
    def nbytes(self) -> int:
        return bytes_of(*self._tensors())

    def shown(self) -> tuple[object, object]:
        return getattr(self.layer, "keys", None), getattr(self.layer, "values", None)

    def states(self, name: str) -> list[Tensor]:
        """The tensors of one of the `STATES`."""
        return tensors_in(vars(self.layer).get(name))

    @property
    def takes_drafts(self) -> bool:
        """transformers' static layer with both keys and a recurrent state gives wrong logits with drafts."""
        return not (isinstance(self.layer, upstream.LinearLayer) and isinstance(self.layer, upstream.StaticLayer))

    def rollback_error(self) -> str | None:
        recurrent = isinstance(self.layer, upstream.LinearLayer)
        recorded = getattr(self.layer, "record_past", False)
        if self.rows and not recorded and (recurrent or type(self.layer) is not upstream.DynamicLayer):
            return f"a {type(self.layer).__name__} keeps no past states; use `with cache.temporary():`, or reset()"
        return None

    def plan_remove(self, tokens: int) -> Commit:
        """A recording layer also needs the call with 0, on which it drops its record."""
        if not (self.rows and (tokens or getattr(self.layer, "record_past", False))):
            return lambda: None
        if tokens and not self.takes_drafts:
            raise CacheError(f"a {type(self.layer).__name__} cannot take tokens back; use DynamicCache for drafts")
        try:
            return self._plan(lambda twin: twin.crop(-tokens), shallow=isinstance(self.layer, upstream.LinearLayer))
        except (IndexError, RuntimeError, ValueError) as error:
            name = type(self.layer).__name__
            raise CacheError(
                f"a {name} has not recorded its last {tokens} states; use `with cache.temporary():`, or pass "
                "recurrent_states_to_keep to activate_past_recording()"
            ) from error

    def plan_select(self, rows: Rows) -> Commit:
        if len(rows.picks) == self.rows or not isinstance(self.layer, upstream.StaticLayer):
            return self._plan(lambda twin: twin.reorder_cache(rows.tensor), shallow=False)
        # A static layer may reorder in place, which cannot change the number of rows.
        state = map_tensors(vars(self.layer), lambda each: rows.take(each) if each.ndim > 1 else each.clone())
        state |= dict.fromkeys(state.keys() & {"batch_size", "max_batch_size"}, len(rows.picks))
        return lambda: setattr(self.layer, "__dict__", state)

    def _plan(self, change: Callable[[StockLayer], None], shallow: bool) -> Commit:
        """Apply `change` to a copy. A `shallow` one shares the states, for a change that writes to counters only."""
        twin = copy.copy(self.layer)
        counters = map_tensors(vars(self.layer), lambda each: each if each.ndim else each.clone()) if shallow else None
        twin.__dict__ = counters or self._copied_attributes()
        change(twin)
        return lambda: setattr(self.layer, "__dict__", vars(twin))

    def _copied_attributes(self) -> dict[str, Any]:
        """Growing layers replace their keys and values. All other tensors may be written in place."""
        grows = isinstance(self.layer, upstream.DynamicLayer | upstream.DynamicCache)
        safe = ("keys", "values", "key_cache", "value_cache") if grows else ()
        return {
            name: map_tensors(value, (lambda tensor: tensor) if name in safe else Tensor.clone)
            for name, value in vars(self.layer).items()
        }

    def copy(self) -> StockLayer:
        twin = copy.copy(self.layer)
        twin.__dict__ = self._copied_attributes()
        return twin

    def snapshot(self) -> Commit:
        saved = NativeLayer(self.copy())
        return lambda: setattr(self.layer, "__dict__", saved._copied_attributes())

    def detach(self) -> None:
        self.layer.__dict__ = map_tensors(vars(self.layer), Tensor.detach)

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> None:
        """A state that the model keeps in a precision of its own stays in it."""
        state, own = vars(self.layer), getattr(self.layer, "dtype", None)
        moved = map_tensors(state, lambda each: each.to(device, dtype if each.dtype == own else None))
        changes = {"device": device, "dtype": dtype}
        self.layer.__dict__ = moved | {name: new for name, new in changes.items() if new and state.get(name)}

    def description(self) -> dict[str, Any]:
        return {"class": type(self.layer).__name__, "attributes": vars(self.layer)}


def layer_from(description: dict[str, Any]) -> StockLayer:
    """The layer of a `description`, which must be of a layer class that the installed release has."""
    kind = getattr(cache_utils, description["class"], None)
    bases = upstream.AttentionLayer, upstream.LinearLayer, upstream.DummyLayer
    if not isinstance(kind, type) or not issubclass(kind, bases):
        raise CacheError(f"it has a {description['class']}, which this release of transformers lacks")
    layer: object = object.__new__(kind)
    vars(layer).update(description["attributes"])
    return layer


def parts_of_stock(cache: StockCache) -> list[NativeLayer]:
    """The objects that hold the state of one of transformers' caches."""
    if isinstance(cache, upstream.EncoderDecoderCache):
        inner = [*parts_of_stock(cache.self_attention_cache), *parts_of_stock(cache.cross_attention_cache)]
        return [NativeLayer(cache), *inner]
    return [NativeLayer(each) for each in (cache, *getattr(cache, "layers", ()))]
