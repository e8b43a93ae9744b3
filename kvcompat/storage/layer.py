"""`LayerStore`: the keys and values of one layer, as frozen spans and then a dense tail."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvcompat.errors import CacheError
from kvcompat.storage.codec import Codec
from kvcompat.storage.growing import GrowingTail, tokens_in
from kvcompat.storage.span import SegmentedKV, Span
from kvcompat.storage.tail import CANNOT_ASSIGN, Commit, Tail
from kvcompat.storage.tensors import HeadShape, Pair, Rows, bytes_of, check_heads, for_rows, run_length

WORTH_SHARING = 256
"""Below this many tokens, copying them is faster than attending to them apart."""
MOST_SHARED_SPANS = 8

Encoder = Callable[[Tensor, Tensor, Tensor], Codec]
"""Makes slots, head after head, of (keys, values, the (rows, kv_heads, tokens) mask of those to keep)."""


@dataclass
class Edits:
    """What a user has done to a layer directly, so that the cache's record of tokens has yet to follow."""

    replaced_from: float = float("inf")
    """The columns from this one on are not those that were recorded."""
    changed_values: bool = False
    moved_rows: bool = False

    @classmethod
    def of_all(cls, layers: list["Edits"]) -> "Edits":
        replaced_from = min((each.replaced_from for each in layers), default=float("inf"))
        return cls(replaced_from, any(each.changed_values for each in layers), any(each.moved_rows for each in layers))


@dataclass(eq=False)
class LayerStore:
    """A step only appends to `tail` and attends. Between steps, `plan_seal` moves tail tokens into a span."""

    tail: Tail
    sliding_window: int | None = None
    """The model's window in this layer, whether or not the tail applies it."""
    lossless: bool = True
    """Whether spans are only ever shared, never quantised or evicted from, so that they can return to the tail."""
    spans: tuple[Span, ...] = ()
    shift: tuple[int, ...] | None = None
    """See `SegmentedKV.shift`."""
    zeros_until: int = 0
    """Zeros stand for the columns before this one, which left the window before a release without windows got them."""
    group_offset: int = 0
    """In a quantised layer, groups end at the columns that leave this remainder."""
    left_padding: Tensor | None = None
    """(rows,): in a quantised layer, the columns to leave out of each row's scales."""
    scorer_state: dict[str, Tensor] = field(default_factory=dict)
    """What a scorer needs of the latest tokens, as (rows, any, tokens, any): their queries, or the tokens."""
    scale: float = 1.0
    """The scale of the attention that those queries went through."""
    keys_transformed: bool = False
    """Whether the model works on the keys before it attends. It may mix heads, so all must keep the same tokens."""
    lasting: "LayerStore | None" = None
    """The layer as it was before its temporary tokens, while it has some."""
    edits: Edits | None = None

    # What it holds.

    @property
    def seen(self) -> int:
        return self.tail.seen

    @property
    def rows(self) -> int:
        return self.tail.rows

    @property
    def heads(self) -> HeadShape | None:
        return self.spans[0].heads if self.spans else self.tail.heads

    @property
    def nbytes(self) -> int:
        return self.tail.nbytes + sum(span.nbytes for span in self.spans) + bytes_of(*self.scorer_state.values())

    @property
    def is_evicted(self) -> bool:
        return bool(self.spans) and self.spans[0].columns is not None

    @property
    def growing_tail(self) -> GrowingTail:
        """Only a layer with such a tail has spans."""
        assert isinstance(self.tail, GrowingTail)
        return self.tail

    def check(self, keys: Tensor, values: Tensor) -> None:
        self.tail.check(keys, values)
        if self.spans:
            check_heads(self.spans[0].heads, keys, values)

    def append(self, keys: Tensor, values: Tensor) -> SegmentedKV:
        """Add tokens, and return what they attend to, where it lies."""
        tail, spans = self.tail, self.spans
        seen = tail.seen
        if spans and (seen == tail.offset or keys.device != spans[0].slots.keys.device):
            self.check(keys, values)
            self.to(keys.device)
            spans = self.spans
        keys, values = tail.append(keys, values)
        if spans and tail.window is not None:
            if tail.offset > spans[-1].stop:
                self.spans = ()
            spans = tuple(span for span in spans if span.stop > seen - tail.window + 1)
        return SegmentedKV(spans, keys, values, self.shift)

    def segmented(self) -> SegmentedKV:
        """Everything that it holds. It must hold something."""
        if self.tail.seen > self.tail.offset or not self.spans:
            return SegmentedKV(self.spans, *self.tail.read(), self.shift)
        empty = (each.new_empty(self.rows, self.spans[0].kv_heads, 0, each.shape[1]) for each in _like(self.spans[0]))
        return SegmentedKV(self.spans, next(empty), next(empty), self.shift)

    def read(self, first: int | None = None) -> Pair:
        """The columns from `first` on as dense tensors; by default those that the next token attends to."""
        return dense(self.segmented(), self.tail.first_visible(self.seen) if first is None else first, self.seen)

    def unshare(self) -> None:
        """Give each row its own copy of shared spans, in the tail."""
        if self.spans and self.lossless:
            old, start = self.growing_tail, self.spans[0].start
            tail = old.empty_at(0, 0)
            tail.load(*self.read(start), old.seen)
            self._note_writes()
            self.tail, self.spans, self.shift = tail, (), None

    # What users read and assign.

    def has(self) -> tuple[bool, bool]:
        """Whether `shown` would give keys, and whether it would give values."""
        return (True, True) if self.spans else self.tail.has()

    def shown(self) -> tuple[object, object]:
        if self.lasting is not None:
            return self.lasting.shown()
        if self.is_evicted:
            raise CacheError(
                "a compressed layer has no rectangle of keys and values, as each head keeps its own tokens; "
                "read kept_positions(layer), or use a DynamicCache"
            )
        if self.spans and self.shared_until() <= self.seen:  # or else padded rows are not yet fed to the spans' end
            self.unshare()  # users write to what they read
        return self.read() if self.spans else self.tail.shown()

    def assign(self, name: str, tensor: object) -> None:
        """Replace the layer's "keys" or its "values"."""
        if self.lasting is not None:
            raise CacheError("the context cannot be assigned while it has temporary tokens; call clear_temp_kv_cache()")
        if not self.lossless:
            raise CacheError(CANNOT_ASSIGN)
        keys, values = self.shown()
        old, first = keys if name == "keys" else values, self.seen - tokens_in(keys)
        self.tail.assign(*((tensor, values) if name == "keys" else (keys, tensor)))
        if torch.compiler.is_compiling():
            return
        edits, tokens = self.editing(), tokens_in(tensor)
        if not (isinstance(old, Tensor) and isinstance(tensor, Tensor) and 0 < tokens <= tokens_in(old)):
            edits.replaced_from = 0
        elif len(old) != len(tensor):
            edits.moved_rows, edits.replaced_from = True, min(edits.replaced_from, first + tokens)
        elif torch.equal(start := old[..., :tokens, :].to(tensor), tensor):
            edits.replaced_from = min(edits.replaced_from, first + tokens)
        elif start.shape == old.shape:
            edits.changed_values = True
        else:
            edits.replaced_from = 0

    def editing(self) -> Edits:
        self.edits = self.edits or Edits()
        return self.edits

    def _note_writes(self) -> None:
        if self.tail.was_written_to():
            self.editing().changed_values = True

    def take_edits(self) -> Edits:
        self._note_writes()
        edits, self.edits = self.edits or Edits(), None
        return edits

    def remember(self, name: str, latest: Tensor, most: int | None = None) -> None:
        """Add to `scorer_state`, which keeps the `most` latest tokens, or all since it was last emptied."""
        earlier = [self.scorer_state[name].expand(len(latest), -1, -1, -1)] if name in self.scorer_state else []
        parts = [*earlier, latest.detach()[:, :, -(most or 0) :]]
        self.scorer_state = {**self.scorer_state, name: torch.cat(parts, 2)[:, :, -(most or 0) :]}

    # Between steps.

    def plan_seal(
        self,
        stop: int | None = None,
        encode: Encoder | None = None,
        kept: Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Commit:
        """Prepare to freeze the tail, up to the column `stop`: to share it, or with `encode` to quantise it.

        To evict, also give the (rows, kv_heads, slots) mask of the slots that are `kept`, over the spans and then the
        tail, and perhaps their `scores`.
        """
        tail, spans = self.growing_tail, list(self.spans)
        stop = tail.seen if stop is None else stop
        keys, values = (each[:, :, : stop - tail.offset] for each in tail.read())
        if encode is None:
            spans.append(Span.of(keys, values, tail.offset))
        else:
            fresh = keys.new_ones(keys.shape[:3], dtype=torch.bool) if kept is None else kept[..., -keys.shape[2] :]
            columns = None if kept is None else (fresh.nonzero()[:, 2] + tail.offset).to(column_dtype(stop))
            lengths = fresh.sum(2).flatten().tolist()
            span = Span.of_runs(encode(keys, values, fresh), lengths, keys.shape[1], tail.offset, stop, columns)
            if kept is not None and spans:
                tables = [for_rows(each.slot_table(), tail.rows) for each in spans]
                masks = kept[..., : -keys.shape[2]].split([table.shape[2] for table in tables], 2)  # type: ignore[no-untyped-call]
                spans = [each.take(t.masked_fill(~m, -1)) for each, t, m in zip(spans, tables, masks, strict=True)]
            while spans and spans[-1].rows == span.rows and spans[-1].can_join(span):
                span = spans.pop().join(span)
            spans.append(span if scores is None or kept is None else replace(span, scores=scores[kept]))
        self._note_writes()
        rest = tail.after(stop)
        return lambda: vars(self).update(spans=tuple(spans), tail=rest)

    def share(self) -> None:
        """Freeze all the tokens, so that rows and copies can read them without a copy each."""
        if self.lossless and (self.shift is not None or len(self.spans) >= MOST_SHARED_SPANS):
            self.unshare()
        if self.tail.seen > self.tail.offset:
            self.plan_seal()()

    def _is_worth_sharing(self, copies: int) -> bool:
        growing = self.lossless and self.shift is None and self.tail.can_be_sealed
        return growing and copies * (self.tail.seen - self.tail.offset) >= WORTH_SHARING

    def rollback_error(self, length: int, into_evicted: bool = False) -> str | None:
        """Why a rollback to `length` tokens cannot be exact. With `into_evicted`, what was evicted may stay so."""
        if not 0 < length < self.seen:
            return None
        if self.is_evicted and (self.shift or not into_evicted) and length < self.shared_until(evicted_only=True):
            stop = self.shared_until(evicted_only=True)
            return f"the first {stop} tokens were compressed together; use `with cache.temporary():`, or reset()"
        oldest = self.spans[0].start if self.spans else self.tail.offset if self.tail.can_be_sealed else 0
        if max(length - (self.sliding_window or length) + 1, 0) < (oldest := max(oldest, self.zeros_until)):
            return (
                f"a sliding layer has dropped the tokens before {oldest}; use `with cache.temporary():`, "
                "or a DynamicCache without config, which keeps them all"
            )
        return self.tail.rollback_error(length)

    def shared_until(self, evicted_only: bool = False) -> int:
        """The column after the last that the spans cover in any row."""
        spans = [span for span in self.spans if span.columns is not None or self.shift or not evicted_only]
        return spans[-1].stop + max(self.shift or (0,)) if spans else 0

    def truncate(self, length: int) -> None:
        dropped = self.seen - length
        if not length:
            self.reset()
        if not length or dropped <= 0:
            return
        if self.left_padding is not None:  # real tokens may come where there was padding
            self.left_padding = self.left_padding.clamp(max=length)
        if self.shift is not None and length < self.shared_until():
            self.unshare()
        spans = tuple(span.before(length) for span in self.spans if span.start < length)
        state = {name: each[:, :, :-dropped] for name, each in self.scorer_state.items() if each.shape[2] > dropped}
        self.tail.truncate(length)
        self.spans, self.scorer_state = spans, state
        if self.lasting is not None and length <= self.lasting.seen:
            self.lasting = None

    def plan_select(self, rows: Rows) -> Commit:
        """Prepare to keep these rows. Those that are repeated go on reading one copy of a long text."""
        before, picks = self.rows, rows.picks
        if not before:
            return lambda: None
        if len(picks) > before and self._is_worth_sharing(run_length(picks) - 1):
            self.share()
        spans = []
        for span in self.spans:
            owners = [pick * span.rows // before for pick in picks]
            spans.append(span.select(owners[:: run_length(owners)]))
        shift = self.shift and tuple(self.shift[pick] for pick in picks)
        changes: dict[str, object] = {
            "spans": tuple(spans),
            "shift": shift if shift and any(shift) else None,
            "scorer_state": {name: rows.take(each) for name, each in self.scorer_state.items()},
            "left_padding": None if self.left_padding is None else rows.take(self.left_padding),
        }
        if self.lasting is not None and self.lasting.rows > 1:
            changes["lasting"] = lasting = self.lasting.fork()
            lasting.plan_select(rows)()
        commit_tail = self.tail.plan_select(rows)

        def commit() -> None:
            commit_tail()
            vars(self).update(changes)

        return commit

    def reset(self) -> None:
        self.tail.reset()
        vars(self).update(vars(LayerStore(self.tail, self.sliding_window, self.lossless)))

    def to(self, device: torch.device | None, dtype: torch.dtype | None = None) -> None:
        self.tail.to(device, dtype)
        self.spans = tuple(span.to(device, dtype) for span in self.spans)
        self.scorer_state = {name: each.to(device) for name, each in self.scorer_state.items()}
        if self.lasting is not None:
            self.lasting = self.lasting.fork()
            self.lasting.to(device, dtype)

    def detach(self) -> None:
        self.tail.detach()
        self.spans = tuple(span.detach() for span in self.spans)

    # Copies.

    def _with(self, tail: Tail) -> "LayerStore":
        return replace(self, tail=tail, edits=copy.copy(self.edits))

    def fork(self) -> "LayerStore":
        """A copy for use in this thread, which shares a growing tail's memory."""
        return self._with(self.tail.snapshot()() if self.tail.can_be_sealed else self.tail.clone())

    def clone(self) -> "LayerStore":
        """A copy for any use. A long tail becomes a span that both read."""
        if self._is_worth_sharing(1) and self.growing_tail.is_private:
            self.share()
        twin = self._with(self.tail.clone())
        twin.lasting = self.lasting and self.lasting.clone()
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> "LayerStore":
        with torch.no_grad():
            twin = self._with(self.tail.clone())
        twin.lasting = copy.deepcopy(self.lasting, memo)
        twin.detach()
        return twin

    def snapshot(self, keep: int = 0) -> Commit:
        """A function that puts the layer back as it is now. See `Tail.snapshot`."""
        fields, restore_tail = vars(self._with(self.tail)), self.tail.snapshot(keep)
        del fields["tail"]
        return lambda: vars(self).update(fields, tail=restore_tail(), edits=copy.copy(fields["edits"]))


def column_dtype(stop: int) -> torch.dtype:
    """The narrowest that holds the columns before `stop`."""
    return torch.int16 if stop <= 2**15 else torch.int32


def _like(span: Span) -> Pair:
    """Empty keys and values with the widths, dtypes and device of a span's."""
    return span.slots.take(span.slots.keys.new_empty(0, dtype=torch.long)).read()


def dense(kv: SegmentedKV, first: int, stop: int) -> Pair:
    """The columns from `first` to `stop`, where the tail ends, with zeros for those that are not held."""
    rows, tail = len(kv.keys), (kv.keys, kv.values)
    spans, in_order = [], kv.shift is None
    parts: tuple[list[Tensor], list[Tensor]] = [], []
    for span in kv.spans:
        if span.stop > first or kv.shift:
            spans.append(span)
            in_order &= span.columns is None
            for held, slots, own in zip(parts, span.read(), tail, strict=True):
                held.append(for_rows(slots, rows).to(own.dtype))
    result = []
    for held, own in zip(parts, tail, strict=True):
        whole = torch.cat([*held, own], 2) if in_order and held else own
        if not in_order:  # empty slots go to a spare column
            whole = torch.nn.functional.pad(own, (0, 0, stop - own.shape[2], 1))
            for span, slots in zip(spans, held, strict=True):
                columns = span.shifted_columns(rows, kv.shift)
                columns = columns.masked_fill((columns < 0) | (columns > stop), stop)
                whole = whole.scatter(2, columns[..., None].expand_as(slots), slots)
            whole = whole[:, :, :-1]
        missing = stop - first - whole.shape[2]
        result.append(torch.nn.functional.pad(whole, (0, 0, missing, 0)) if missing > 0 else whole[:, :, -missing:])
    return result[0], result[1]
