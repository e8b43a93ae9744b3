"""`CacheState`: a cache's layers and its record of tokens, and the operations that must keep the two in step."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor

from kvcompat import torch_private
from kvcompat.adapters import plan, upstream
from kvcompat.adapters.arguments import whole_number
from kvcompat.adapters.attention import AttentionCall
from kvcompat.adapters.callers import Caller
from kvcompat.adapters.layer import Layer
from kvcompat.adapters.native import NativeLayer
from kvcompat.adapters.plan import Planned
from kvcompat.adapters.upstream import Config, Inputs, StockLayer
from kvcompat.adapters.widths import StaticWidths
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.passes import Passes
from kvcompat.errors import CacheError
from kvcompat.reuse.codes import GIVEN
from kvcompat.reuse.plan import Reuse
from kvcompat.reuse.record import Record
from kvcompat.storage import journal
from kvcompat.storage.layer import Edits, LayerStore
from kvcompat.storage.tail import Commit, despite_interrupt
from kvcompat.storage.tensors import Pair, Rows
from kvcompat.storage.transfer import Prefetch

MAX_LAYERS = 10_000
_ATTENDING = Layer, upstream.AttentionLayer  # not a union, which torch 2.6 cannot compile
_NOT_CONTENTS = ("_lock", "context", "step", "caller", "last_reuse", "next_step_is_compiled", "open_prompt")
_NOT_CONTENTS += ("before_pass", "prefetch")  # type: ignore[assignment]

QueryHook = Callable[[int, LayerStore, AttentionCall, Tensor | None], None]
"""Gets the index and store of a layer, its call of attention, and its keys if the model has transformed them."""


class NoSuchLayer(CacheError, KeyError, IndexError):
    """Releases have raised both `KeyError` and `IndexError` for this."""

    __str__ = CacheError.__str__


class Step(Protocol):
    """What serves the updates of one forward pass: a `Policy`, or an object that it made for the pass."""

    def update(
        self, state: "CacheState", store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair: ...

    def finish(self, state: "CacheState", context: ForwardContext) -> None: ...


@dataclass(eq=False)
class CacheState:
    """All that changes in a cache."""

    make_layer: Callable[[int | None], StockLayer]
    """Makes an empty layer, given the model's sliding window in it."""
    planned: tuple[Planned, ...] = ()
    """The layers of a cache made from a config. Its native layers are blanks, to copy."""
    layers: list[StockLayer] = field(default_factory=list)
    record: Record = field(default_factory=Record)
    unrecorded: int = GIVEN
    """The record's code for tokens that did not come through an attached model."""
    last_reuse: Reuse | None = None
    invalid_reason: str | None = None
    """Why the cache cannot be used until it is reset."""
    counted: int | None = None
    """`_seen_tokens`, once a subclass counts them itself."""
    loaded_layers: int = 0
    """How many layers a loaded cache has, until a model has been found to have as many."""
    born_in: int = -1
    """The backward pass in which the cache was made. One made during a recomputation belongs to it."""
    past_recording: Inputs | None = None
    """The arguments of the last `activate_past_recording`."""

    # The forward pass that is running.
    context: ForwardContext | None = None
    step: Step | None = None
    caller: Caller | None = None
    """The model of this pass, if it is not attached."""
    passes: Passes = field(default_factory=Passes)
    touched_native: bool = False
    """Whether this pass may have written to a native layer."""
    widths: StaticWidths = field(default_factory=StaticWidths)
    next_step_is_compiled: bool | None = None
    """Known while an attached `generate` prepares a step."""
    prefetch: Prefetch | None = None
    """In an offloading cache, the next layer on its way to the device."""
    is_stacked: bool = False
    """Whether `stack` has padded its rows, so that a caller may not know the padding."""
    may_be_padded: bool = False
    """Whether a model that is not attached may have put padding in."""

    # In an EncoderDecoderCache.
    cross: "CacheState | None" = None
    """The cross-attention cache, which must have the same rows as this one."""
    is_cross: bool = False
    is_updated: dict[int, bool] = field(default_factory=dict)

    # In a cache that runs the model itself.
    is_scratch: bool = False
    """Whether this is a copy for such passes, of which no record is kept."""
    query_hook: QueryHook | None = None
    open_prompt: list[Commit] | None = None
    """Inside `CompressedCache.prompt()`: what is put off until the block ends."""
    readers: tuple[tuple[int, int], ...] = ()
    """(id of the module, layer) for each call of attention in the last pass, so that `verify` can follow them."""
    before_pass: Callable[[], None] | None = None
    """Called before each pass of an attached model, so that `verify` can follow a prompt that is split into several."""

    @property
    def lock(self) -> "threading.RLock":
        """Held for a whole pass or `generate` of an attached model, and for every change to all layers."""
        lock: threading.RLock = vars(self).get("_lock") or vars(self).setdefault("_lock", threading.RLock())
        return lock

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_CONTENTS}

    # The list of layers.

    def stores(self) -> list[LayerStore]:
        return [each.noted_store() if journal.OPEN else each.store for each in self.layers if isinstance(each, Layer)]

    def natives(self) -> list[NativeLayer]:
        return [NativeLayer(layer) for layer in self.layers if not isinstance(layer, Layer)]

    def every_layer(self) -> list[LayerStore | NativeLayer]:
        return [*self.stores(), *self.natives()]

    def attending(self, index: int | None = 0) -> LayerStore | NativeLayer | None:
        """That layer. Layer 0 stands for the whole model, so it yields to the first that holds keys."""
        if index and index < 0:
            raise NoSuchLayer(f"layer_idx must be at least 0, not {index}")
        chosen = self.layers[index or 0] if (index or 0) < len(self.layers) else None
        for layer in () if index else self.layers:
            if isinstance(layer, _ATTENDING):
                chosen = layer
                break
        return chosen.noted_store() if isinstance(chosen, Layer) else None if chosen is None else NativeLayer(chosen)

    def first_store(self) -> LayerStore | None:
        return next((layer.noted_store() for layer in self.layers if isinstance(layer, Layer)), None)

    @property
    def seen(self) -> int:
        first = self.attending()
        return 0 if first is None else first.seen

    @property
    def rows(self) -> int:
        for layer in self.layers:
            if rows := layer.store.tail.rows if isinstance(layer, Layer) else NativeLayer(layer).rows:
                return rows
        return 0

    def blank_layers(self) -> list[StockLayer]:
        return [
            self.make_layer(each.window) if each.native is None else copy.deepcopy(each.native) for each in self.planned
        ]

    def follow(self, planned: list[Planned]) -> None:
        """Give an empty cache the layers of a config."""
        self.planned = tuple(planned)
        self.layers = self.blank_layers()

    def checked_index(self, layer_idx: object) -> int:
        index = whole_number(layer_idx, "layer_idx")
        limit = len(self.layers) if self.planned else MAX_LAYERS
        if not 0 <= index < limit:
            reason = "the config has" if self.planned else "a cache has at most"
            raise NoSuchLayer(f"layer_idx is {index}, but {reason} {limit} layers, counted from 0")
        return index

    def extend_to(self, layer_idx: int) -> None:
        self.layers.extend([self.make_layer(None) for _ in range(len(self.layers), self.checked_index(layer_idx) + 1)])

    def assign(self, index: int, name: str, tensor: object) -> None:
        self.extend_to(index)
        setattr(self.layers[index], name, tensor)

    def drop_unused_layers(self) -> None:
        while len(self.layers) > len(self.planned) and not getattr(self.layers[-1], "is_initialized", True):
            self.layers.pop()

    def check_loaded_shape(self, config: Config, with_heads: bool = False) -> None:
        """Refuse a model that a loaded cache cannot have come from."""
        if not self.loaded_layers:
            return
        store, layers = self.first_store(), plan.layer_count(config)
        heads = store.heads[0] if store is not None and store.heads else None
        other_depth = layers and not 0 <= layers - self.loaded_layers <= plan.idle_layers(config)
        if other_depth or (with_heads and heads and heads not in plan.stored_heads(config, heads)):
            raise CacheError(
                f"the loaded cache has the shape of another model: {self.loaded_layers} layers"
                f"{f' of {heads} key-value heads' if heads else ''}; use the model that filled it"
            )
        self.loaded_layers = 0

    # The record.

    def synced_record(self, seen: int, look_for_writes: bool = True) -> Record:
        """The record, brought up to date with what has happened outside an attached model."""
        stores = [layer.store for layer in self.layers if isinstance(layer, Layer)]
        record, edits = self.record.truncated(seen), Edits()
        if look_for_writes or any(map(attrgetter("edits"), stores)):
            edits = Edits.of_all([store.take_edits() for store in stores])
        record = record.truncated(int(min(edits.replaced_from, seen)))
        if record.length and record.rows > 1 and (edits.moved_rows or self.rows not in (0, record.rows)):
            record = record.without_rows()
        if edits.changed_values:
            record.pinned = record.length
        if record.length < seen:
            by_hand = edits.changed_values or not edits.replaced_from
            record.mark(GIVEN if by_hand else self.unrecorded, seen - record.length)
        self.record, self.unrecorded = record, GIVEN
        return record

    # Changes to every layer. Each is made whole or not at all, even if Ctrl-C arrives.

    def _change_layers(self, planners: list[Callable[[], Commit]]) -> None:
        """One layer at a time is prepared and committed, so that only one is ever held twice."""
        if self.invalid_reason:
            raise CacheError(self.invalid_reason)
        todo: list[Callable[[], Commit]] = planners[::-1]
        commit: Commit | None = None

        def run() -> None:
            nonlocal commit
            while todo:
                commit = commit or todo[-1]()
                commit()
                commit, _ = None, todo.pop()

        try:
            despite_interrupt(run)
        finally:
            if 0 < len(todo) < len(planners):
                self.invalid_reason = "a change to the cache failed in the middle; call reset()"

    def rollback_error(self, length: int, into_evicted: bool = False) -> str | None:
        """Why a rollback to `length` cannot be exact. With `into_evicted`, what was evicted may stay so."""
        errors = [store.rollback_error(length, into_evicted) for store in self.stores()]
        errors += [native.rollback_error() for native in self.natives() if 0 < length < self.seen]
        return self.invalid_reason if length and self.invalid_reason else next(filter(None, errors), None)

    def truncate(self, length: int, into_evicted: bool = False) -> None:
        with self.lock:
            if not length:
                self.reset()
                return
            seen = self.seen
            if error := self.rollback_error(length, into_evicted):
                raise CacheError(f"cannot roll back from {seen} to {length} tokens: {error}")
            commits = [native.plan_remove(max(seen - length, 0)) for native in self.natives()]
            commits += [lambda store=store: store.truncate(length) for store in self.stores()]
            self._change_layers([lambda each=each: each for each in (*commits, lambda: self._cut_record(length))])  # type: ignore[misc]

    def _cut_record(self, length: int) -> None:
        self.record = self.record.truncated(length)
        self.counted = None if self.counted is None else min(self.counted, length)

    def select(self, rows: Rows) -> None:
        with self.lock:
            record = self.record.selected(rows) if self.record.rows == self.rows > 1 else self.record
            planners = [lambda each=each: each.plan_select(rows) for each in self.every_layer()]
            self._change_layers([*planners, lambda: lambda: setattr(self, "record", record)])

    def fit_batch(self, states: object) -> None:
        """A one-row cache serves any batch: all its layers take the rows of `states` together."""
        if isinstance(states, Tensor) and len(states) > 1 and self.rows == 1:
            self.select(Rows.repeated(1, len(states)))

    def reset(self) -> None:
        def commit() -> None:
            del self.layers[len(self.planned) :]
            for index, (layer, planned) in enumerate(zip(self.layers, self.planned, strict=False)):
                if isinstance(layer, Layer):
                    layer.noted_store().reset()
                else:  # transformers' own reset keeps the batch size
                    native = planned.native
                    self.layers[index] = self.make_layer(planned.window) if native is None else copy.deepcopy(native)
            self.record, self.passes, self.unrecorded, self.is_updated = Record(), Passes(), GIVEN, {}
            self.counted = self.invalid_reason = self.past_recording = None
            self.loaded_layers, self.may_be_padded, self.is_stacked = 0, False, False

        with self.lock:
            despite_interrupt(commit)

    def abort(self, seen: int, rows: int = 0) -> None:
        """Take back a forward pass that failed, which began with `seen` tokens in that many `rows`."""
        stores = self.stores()
        recurrent = seen and self.touched_native and any(native.rows for native in self.natives())
        if recurrent or any(store.rollback_error(seen) for store in stores):
            self.invalid_reason = "a forward pass was interrupted, and this cache cannot take it back; call reset()"
        elif not seen:
            self.reset()
        else:
            for store in stores:
                store.truncate(seen)
            self._cut_record(seen)
            if rows == 1 < self.rows:
                self.select(Rows.of([0]))

    # Copies.

    def _contents(self) -> dict[str, object]:
        mutable = (list, dict, Record, Passes, StaticWidths)
        return {
            name: copy.copy(each) if isinstance(each, mutable) else each for name, each in self.__getstate__().items()
        }

    def snapshot_without_stores(self) -> Commit:
        """A function that puts back all but our own layers, which gradient checkpointing notes one by one."""
        saved = object.__new__(CacheState)
        saved.__dict__, natives = self._contents(), [native.snapshot() for native in self.natives()]

        def restore() -> None:
            vars(self).update(saved._contents())
            for each in natives:
                each()

        return restore

    def snapshot(self, keep: int = 0) -> Commit:
        """A function that puts the cache back as it is now. See `Tail.snapshot`."""
        with self.lock:
            parts = [self.snapshot_without_stores(), *(store.snapshot(keep) for store in self.stores())]

        def restore() -> None:
            for each in parts:
                each()

        def restore_whole() -> None:
            with self.lock:
                despite_interrupt(restore)

        return restore_whole

    def copied(self, copy_store: Callable[[LayerStore], LayerStore]) -> "CacheState":
        with self.lock:
            twin = object.__new__(CacheState)
            twin.__dict__ = self._contents()
            twin.layers = [
                type(each)(copy_store(each.noted_store())) if isinstance(each, Layer) else NativeLayer(each).copy()
                for each in self.layers
            ]
        return twin


def new_state(make_layer: Callable[[int | None], StockLayer]) -> CacheState:
    return CacheState(make_layer, born_in=-1 if torch.compiler.is_compiling() else torch_private.backward_pass())
