"""`Cache`: the base of every cache here, and of users' own."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor

from kvcompat import torch_private
from kvcompat.adapters import callers, subclasses
from kvcompat.adapters.arguments import checked_device, whole_number
from kvcompat.adapters.layer import Layer
from kvcompat.adapters.plan import Planned
from kvcompat.adapters.upstream import Inputs, StockLayer
from kvcompat.caches import contents, files, offload, stacking
from kvcompat.caches.policy import Policy
from kvcompat.caches.state import CacheState
from kvcompat.caches.transformers_api import TransformersAPI
from kvcompat.errors import CacheError
from kvcompat.reuse.codes import GIVEN, UNKNOWN
from kvcompat.reuse.plan import Reuse
from kvcompat.storage import journal
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tail import Commit
from kvcompat.storage.tensors import Pair, check_pair, check_rows

C = TypeVar("C", bound="Cache")


class Cache(TransformersAPI):
    """A cache that keeps every token, and the base of your own: subclass it and override `update`.

    Args:
        layers: layers of transformers' own to use, in place of kvcompat's.
        layer_class_to_replicate: a class of such layers, of which one is made for each layer of the model.
        offloading: keep all but the current layer in host memory.
        offload_only_non_sliding: with `offloading`, leave sliding layers on their device.

    Example:
        class Counting(kvcompat.Cache):
            updates = 0

            def update(self, keys, values, layer_idx, cache_kwargs=None):
                self.updates += 1
                return super().update(keys, values, layer_idx, cache_kwargs)
    """

    has_own_update: ClassVar[bool] = False
    """Whether a subclass overrides `update`, so that nothing may be assumed about its contents."""
    policy_class: ClassVar[Callable[..., Policy]] = Policy
    """Makes `kv_policy` from saved settings. This is not a public interface."""

    def __init__(
        self,
        layers: list[StockLayer] | None = None,
        layer_class_to_replicate: Callable[[], StockLayer] | None = None,
        offloading: bool = False,
        offload_only_non_sliding: bool = True,
    ) -> None:
        if offloading:
            self.kv_configure(Policy(offloading=True, only_non_sliding=offload_only_non_sliding))
        if layers is not None:
            blanks = (None if isinstance(each, Layer) else copy.deepcopy(each) for each in layers)
            self.kv_state.planned, self.layers = tuple(Planned(native=each) for each in blanks), layers
        if layer_class_to_replicate is not None:
            self.layer_class_to_replicate = layer_class_to_replicate

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith(("kvcompat.caches", "kvcompat.attach")):
            _register(cls)
        else:
            subclasses.adapt(cls)
            cls.has_own_update |= str(cls.update.__module__).partition(".")[0] != "kvcompat"

    def kv_configure(self, policy: Policy, planned: Iterable[Planned] = ()) -> None:
        """For the constructors of subclasses: set the policy, and the layers that a config calls for."""
        self.kv_policy, self.kv_state.make_layer = policy, policy.new_layer
        self.kv_state.follow(list(planned))

    # A step.

    def update(
        self,
        key_states: Tensor,
        value_states: Tensor,
        layer_idx: int,
        cache_kwargs: Inputs | None = None,
        *args: object,
        **kwargs: Inputs,
    ) -> Pair:
        """Add a layer's new keys and values, and return those that its queries attend to.

        Args:
            key_states: (rows, kv_heads, tokens, head_dim).
            value_states: the same, with a width of its own.
            layer_idx: the layer, counted from 0.
            cache_kwargs: what some releases' models pass along, such as `cache_position`.
        """
        state = self._state if journal.OPEN else self.kv_state
        layers = state.layers
        if type(layer_idx) is not int or not 0 <= layer_idx < len(layers):
            layer_idx = state.checked_index(layer_idx)
        if layer_idx < len(layers):
            layer = layers[layer_idx]
        else:
            layer = self.layer_class_to_replicate() if self.layer_class_to_replicate else state.make_layer(None)
        if isinstance(layer, Layer):
            store, policy = layer.noted_store() if journal.OPEN else layer.store, self.kv_policy
            if torch.compiler.is_compiling():
                state.unrecorded = UNKNOWN
            elif state.context is None or torch.is_grad_enabled() or key_states.shape[0] != store.tail.rows:
                self._admit(state, store, key_states, value_states, layer_idx)
            options = cache_kwargs if isinstance(cache_kwargs, dict) else kwargs.get("kwargs") or {}
            if policy.offloading:
                offload.fetch(state, layer_idx, key_states.device)
            pair = (state.step or policy).update(state, store, key_states, value_states, layer_idx, options)
            if policy.offloading and not (policy.only_non_sliding and layer.is_sliding):
                offload.put_back(store, key_states.device)
        elif hasattr(layer, "update"):
            state.fit_batch(key_states)
            state.touched_native = True
            pair = layer.update(key_states, value_states, *filter(None, [cache_kwargs]), *args, **kwargs)
        else:
            raise CacheError("this is a linear-attention layer, which holds no keys and values; check the layer index")
        if layer_idx >= len(layers):
            state.extend_to(layer_idx)
            layers[layer_idx] = layer
        # A subclass may have added this step to `_seen_tokens` before it called us.
        if state.counted is not None and layer_idx == 0 and not (self.has_own_update and state.counted == state.seen):
            state.counted += key_states.shape[2]
        return pair

    def _admit(self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int) -> None:
        """The checks that an attached model would have made before its pass, and those of a new batch size."""
        if state.invalid_reason:
            raise CacheError(state.invalid_reason)
        if torch.is_grad_enabled():
            journal.refuse_recomputation(state.born_in)
        if type(keys) is not Tensor or type(values) is not Tensor or keys.ndim != 4 or keys.shape != values.shape:
            check_pair(keys, values)
        if store.tail.rows != keys.shape[0] and state.rows not in (0, keys.shape[0]):
            self._grow(state, store, keys, values)
        if state.context is not None:
            return
        seen, passes = store.tail.seen, state.passes
        if self.has_own_update or passes.enter(index, seen, keys.shape[2]):
            state.caller = callers.calling_model(first_step=not seen)
            if state.caller is not None:
                state.check_loaded_shape(state.caller.config)
                if state.unrecorded == GIVEN and index == 0:  # what is there already was put in by hand
                    state.synced_record(seen)
                state.unrecorded = UNKNOWN
        elif index > passes.last_layer_before and state.caller and passes.is_gap(index, seen, keys.shape[2]):
            self._roll_back_to(seen, index)

    def _grow(self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor) -> None:
        check_rows(1 if store.rows == 1 and self.kv_policy.grows_by_layer else state.rows, len(keys))
        store.check(keys, values)
        if not (self.kv_policy.grows_by_layer and store.rows == 1) or state.natives() or state.cross is not None:
            for each in filter(None, (state, state.cross)):
                each.fit_batch(keys)

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        """How many of the tokens seen will still be held beside `new_seq_length` more."""
        # Old attention asks this before it updates, and would fail on a gap with an error of its own.
        state, seen = self._state, self.get_seq_length(layer_idx)
        unattached = state.caller is not None and state.context is None and not self.has_own_update
        if layer_idx and unattached and state.passes.is_gap(layer_idx, seen, new_seq_length):
            self._roll_back_to(seen, layer_idx)
        return super().get_usable_length(new_seq_length, layer_idx)

    def _roll_back_to(self, seen: int, layer_idx: int) -> NoReturn:
        state = self._state
        state.touched_native = True
        state.abort(seen)
        raise CacheError(
            state.invalid_reason
            or f"an earlier forward pass stopped before layer {layer_idx}, or was that of a smaller model. The "
            f"cache has been rolled back to the {seen} tokens that every layer holds; feed the rest again"
        )

    # The whole cache.

    def reset(self) -> None:
        """Become as new."""
        for state in self.kv_states():
            state.reset()
            state.last_reuse = None

    def snapshot(self, keep: int = 0) -> Commit:
        """A function that puts the cache back as it is now. This is not a public interface; see `temporary`."""
        return self._snapshot(lambda state: state.snapshot(keep))

    @contextmanager
    def temporary(self: C) -> Iterator[C]:
        """A block at whose end everything that happened to the cache inside it is undone.

        Example:
            with cache.temporary():
                model.generate(**question, past_key_values=cache)
        """
        restore = self.snapshot()
        try:
            yield self
        finally:
            restore()

    @property
    def last_reuse(self) -> Reuse | None:
        """What the last `generate` of an attached model took from the cache: `reused`, `computed` and `reason`."""
        return self.kv_state.last_reuse

    def trust(self: C) -> C:
        """Accept what the cache holds now under any model, hooks and adapters. Prompts must still match its tokens.

        Example:
            model(prompt, past_key_values=cache)
            model.set_adapter("other")
            model.generate(longer_prompt, past_key_values=cache.trust())
        """
        with self.kv_state.lock:
            self._state.synced_record(self.get_seq_length()).trust()
        return self

    def detach(self: C) -> C:
        """Cut what is cached from the autograd graph, for truncated backpropagation. Returns the cache."""
        for state in self.kv_states():
            for layer in state.every_layer():
                layer.detach()
        return self

    def to(self: C, device: torch.device | str | torch.dtype | None = None, dtype: torch.dtype | None = None) -> C:
        """Move the cache in place, as a module's `to` does, and return it. It keeps its record of tokens.

        Args:
            device: where to keep the tensors. A dtype may be given here too.
            dtype: a floating-point type for the keys and values.
        """
        device, dtype = (None, device) if isinstance(device, torch.dtype) else (device, dtype)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise CacheError(f"dtype must be a floating-point type, such as torch.bfloat16, not {dtype!r}")
        target = None if device is None else checked_device(device)
        for state in self.kv_states():
            with state.lock:
                for layer in state.every_layer():
                    layer.to(target, dtype)
        return self

    @property
    def nbytes(self) -> int:
        """The memory that the layers hold: keys and values, with their scales, indices and spare capacity."""
        return sum(layer.nbytes for state in self.kv_states() for layer in state.every_layer())

    def __repr__(self) -> str:
        settings = self.kv_policy.settings(self.kv_state).items()
        shown = "".join(f"{name}={value!r}, " for name, value in settings if not isinstance(value, list | None))
        held = f"layers={len(self)}, rows={self.kv_state.rows}, tokens={self.get_seq_length()}, nbytes={self.nbytes:,}"
        return f"{type(self).__name__}({shown}{held})"

    # Copies and files.

    def _copied(self: C, copy_store: Callable[[LayerStore], LayerStore]) -> C:
        twin = object.__new__(type(self))
        twin.__dict__ = self._own_attributes() | {"kv_state": self._state.copied(copy_store)}
        vars(twin).pop("update", None)  # a wrapper of this object's method would write to this object
        return twin

    def __copy__(self: C) -> C:
        """An independent cache. A long text is shared until one of the two needs it as a tensor."""
        return self._copied(LayerStore.clone)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A cache that transformers pickled has `key_cache` and `value_cache`, which go through their setters."""
        lists = {name: state[name] for name in ("key_cache", "value_cache", "layers") if name in state}
        self.__dict__.update({name: value for name, value in state.items() if name not in lists})
        for name, value in lists.items():
            setattr(self, name, value)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache to a safetensors file for `kvcompat.load`. The file is replaced whole or not at all."""
        if self.has_own_update:
            raise CacheError(f"{type(self).__name__} has an update of its own, which a file cannot hold; use pickle")
        with self.kv_state.lock:
            tree = self._description(for_export=False)
            if type(self.kv_policy) is not CLASSES[tree["class"]].policy_class:
                raise CacheError(f"{type(self).__name__} has a policy of its own, which a file cannot hold; use pickle")
            files.write(tree, path)

    def _description(self, for_export: bool) -> contents.Tree:
        kind = next(each.__name__ for each in type(self).__mro__ if CLASSES.get(each.__name__) is each)
        return {"class": kind, **contents.describe(self._state, self.kv_policy, for_export)}

    @classmethod
    def _from_description(cls: type[C], tree: contents.Tree) -> C:
        cache = cls.__new__(cls)
        cache.kv_configure(cls.policy_class(**tree["settings"]))
        contents.fill(cache.kv_state, tree)
        return cache

    # Other forms.

    @classmethod
    def from_legacy_cache(
        cls: type[C], past_key_values: Iterable[Sequence[Tensor]] | None = None, num_hidden_layers: int | None = None
    ) -> C:
        """A cache of the (keys, values) of each layer. An attached model takes them for its next prompt's start."""
        cache = cls()
        cache._fill(() if past_key_values is None else past_key_values)
        return cache

    def _fill(self, layers: Iterable[Sequence[Tensor]]) -> None:
        for index, layer in enumerate(layers):
            if not isinstance(layer, tuple | list | Tensor) or len(layer) not in (2, 3):
                raise CacheError("each layer must be (keys, values); for four tensors a layer, use EncoderDecoderCache")
            if isinstance(layer[0], Tensor) and layer[0].ndim > 1:
                self.update(layer[0], layer[1], index)
        if isinstance(layers, Cache) and (seen := layers.get_seq_length()) == self.get_seq_length():
            self.kv_state.record = copy.copy(layers.kv_state.synced_record(seen))

    def batch_split(self: C, full_batch_size: int, split_size: int, num_hidden_layers: int | None = None) -> list[C]:
        """Caches of `split_size` rows each."""
        starts = range(0, full_batch_size, whole_number(split_size, "split_size", 1))
        splits = [copy.copy(self) for _ in starts]
        for start, split in zip(starts, splits, strict=True):
            split.batch_select_indices(slice(start, start + split_size))
        return splits

    @classmethod
    def from_batch_splits(cls: type[C], splits: Sequence[C], num_hidden_layers: int | None = None) -> C:
        """One cache with the rows of all of these, which have equally many tokens."""
        if len({split.get_seq_length() for split in splits}) != 1:
            raise CacheError("the caches must have equally many tokens; kvcompat.stack() pads those that do not")
        if all(type(split) is cls and not split.has_own_update and not split.kv_state.cross for split in splits):
            return stack(splits)
        layers = zip(*(split.to_legacy_cache() for split in splits), strict=True)
        return cls.from_legacy_cache([[torch.cat(parts) for parts in zip(*layer, strict=True)] for layer in layers])


def stack(caches: Sequence[C]) -> C:
    """One batch with the rows of all `caches`, padded on the left to the longest. They are left as they are.

    Args:
        caches: caches of one class and of one model, each with at least one token.

    Example:
        batch = kvcompat.stack([first, second])
        model.generate(**left_padded_prompts, past_key_values=batch)
    """
    caches = list(caches) if isinstance(caches, list | tuple) else []
    if not caches or not isinstance(first := caches[0], Cache) or any(type(each) is not type(first) for each in caches):
        raise CacheError("stack takes a list of kvcompat caches of one class")
    if first.has_own_update or len(first.kv_states()) > 1:
        raise CacheError(f"caches of the class {type(first).__name__} cannot be stacked")
    if any(each.kv_policy.stacked(0, 0) != first.kv_policy.stacked(0, 0) for each in caches):
        raise CacheError("the caches must have the same settings")
    rows, length = sum(each.kv_state.rows for each in caches), max(each.max_cache_len or 0 for each in caches)
    whole = type(first).__new__(type(first))
    whole.kv_configure(first.kv_policy.stacked(rows, length), first.kv_state.planned)
    stacking.fill(whole.kv_state, [each._state for each in caches])
    return whole


CLASSES: dict[str, type[Cache]] = {}
"""Our cache classes by name. Importing a class's module puts it here."""


def _register(kind: type[Cache]) -> None:
    CLASSES[kind.__name__] = kind
    torch_private.register_pytree(
        kind,
        lambda cache: contents.flatten(cache._description(for_export=True)),
        lambda tensors, outline: kind._from_description(contents.unflatten(tensors, outline)),
    )


_register(Cache)
