"""Put the rows of several caches into one, padded on the left."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from kvcompat.adapters.layer import Layer
from kvcompat.adapters.native import NativeLayer, layer_from, map_tensors, tensors_in
from kvcompat.adapters.upstream import StockLayer
from kvcompat.caches.state import CacheState
from kvcompat.errors import CacheError
from kvcompat.reuse.codes import PAD, UNKNOWN
from kvcompat.reuse.record import Record
from kvcompat.storage.codec import Plain
from kvcompat.storage.layer import LayerStore, column_dtype
from kvcompat.storage.span import Span
from kvcompat.storage.tensors import Pair


def fill(whole: CacheState, parts: list[CacheState]) -> None:
    """`whole` must be empty."""
    length = max(part.seen for part in parts)
    kinds = {tuple(isinstance(layer, Layer) for layer in part.layers) for part in parts}
    if len(kinds) > 1 or not all(part.rows and not part.invalid_reason for part in parts):
        raise CacheError("the caches must all hold tokens, from one model")
    longest = max(parts, key=lambda part: part.seen)
    for index, layers in enumerate(zip(*(part.layers for part in parts), strict=True)):
        whole.extend_to(index)
        if isinstance(layers[0], Layer):
            fill_layer(whole.layers[index].store, [layer.noted_store() for layer in layers], length)
        else:
            whole.layers[index] = _stacked_states(layers, longest.layers[index])
    whole.record = _record([part.synced_record(part.seen) for part in parts], [part.rows for part in parts])
    whole.is_stacked = any(part.is_stacked or part.seen < length for part in parts)
    whole.may_be_padded = any(part.may_be_padded or part.seen < length for part in parts)


def _stacked_states(layers: Sequence[StockLayer], longest: StockLayer) -> StockLayer:
    """A recurrent state has no columns, so padding does not change it. Its count of tokens becomes the longest's."""
    name, states = type(longest).__name__, [tensors_in(vars(layer)) for layer in layers]
    if NativeLayer(longest).attends or any(getattr(layer, "record_past", False) for layer in layers):
        raise CacheError(f"a {name} that keeps something for each token cannot be stacked")
    if len({(type(layer), *(each.shape[1:] for each in own)) for layer, own in zip(layers, states, strict=True)}) > 1:
        raise CacheError(f"the caches differ in the states of a {name}, so they are not from one model")
    columns = zip(*states, strict=True)

    def stacked(own: Tensor) -> Tensor:
        every = next(columns)
        return torch.cat([each.to(own) for each in every]) if own.ndim > 1 else own.clone()

    return layer_from(map_tensors(NativeLayer(longest).description(), stacked))


def fill_layer(whole: LayerStore, parts: list[LayerStore], length: int) -> None:
    if not any(part.rows for part in parts):  # it reads another layer's keys
        return
    if len({part.heads for part in parts}) > 1:
        raise CacheError("the caches have heads of different shapes, so they are not from one model")
    if parts[0].tail.counts:  # a ring, which stores no padding
        held, counts = [part.tail.read() for part in parts], [count for part in parts for count in part.tail.counts]
        whole.tail.load(*_left_padded_pairs(held), length, counts)
        return
    first = whole.tail.first_visible(length) if whole.lossless else _fill_spans(whole, parts, length)
    if first < length:
        held = [part.read(part.seen - length + first) for part in parts]
        whole.tail.load(*_left_padded_pairs(held), length)
    whole.zeros_until = max(part.zeros_until and part.zeros_until + length - part.seen for part in parts)


def _left_padded_pairs(pairs: list[Pair]) -> Pair:
    return _left_padded([keys for keys, _ in pairs]), _left_padded([values for _, values in pairs])


def _left_padded(tensors: Sequence[Tensor]) -> Tensor:
    """The rows of these (rows, any, tokens, any) tensors, with zeros before the tokens of the shorter ones."""
    width, padded = max(each.shape[2] for each in tensors), []
    for each in tensors:
        missing = width - each.shape[2]
        padded.append((torch.nn.functional.pad(each, (0, 0, missing, 0)) if missing else each).to(tensors[0]))
    return torch.cat(padded)


def _fill_spans(whole: LayerStore, parts: list[LayerStore], length: int) -> int:
    """Give a quantised or compressed layer all but its tail. Returns the column at which that starts."""
    longest, sealed = max(parts, key=lambda part: part.seen), [part for part in parts if part.spans]
    stop = max((part.tail.offset + length - part.seen for part in sealed), default=0)
    # Such tokens of a part's tail can move into the span only if that changes nothing about them.
    is_plain = all(type(span.slots) is Plain and span.scores is None for part in sealed for span in part.spans)
    moves = any(part.tail.offset + length - part.seen < stop for part in parts)
    if any(part.shift for part in parts):
        raise CacheError("a CompressedCache that has served a padded batch from one text cannot be stacked")
    if (moves and not is_plain) or not _scorer_states_line_up(parts, moves):
        name = "QuantizedCache" if sealed and not sealed[0].is_evicted else "CompressedCache"
        tails = [part.growing_tail.length for part in parts]
        raise CacheError(
            f"each {name} must hold equally many of its latest tokens as they are, as after one prompt each, but they "
            f"hold {tails}; stack them before they decode"
        )
    if sealed:
        filler = _row_span(sealed[0], 0, sealed[0].tail.offset)
        rows = [(part, row, length - part.seen) for part in parts for row in range(part.rows)]
        spans = [_moved(_row_span(part, row, stop - pad) or _hidden(filler), pad, stop) for part, row, pad in rows]
        whole.spans, whole.tail = (_concatenated(spans),), whole.growing_tail.empty_at(stop, len(rows))
    own = (
        torch.zeros(part.rows, dtype=torch.long) if part.left_padding is None else part.left_padding for part in parts
    )
    whole.left_padding = torch.cat([each.cpu() + length - part.seen for each, part in zip(own, parts, strict=True)])
    whole.scorer_state = {
        name: _left_padded([part.scorer_state[name] for part in parts]) for name in longest.scorer_state
    }
    whole.group_offset, whole.scale = longest.group_offset, longest.scale
    whole.keys_transformed = any(part.keys_transformed for part in parts)
    return stop


def _scorer_states_line_up(parts: list[LayerStore], moves: bool) -> bool:
    """Whether what a scorer has kept of each part's latest tokens covers the same columns, or all of a shorter part."""
    for name in {name for part in parts for name in part.scorer_state}:
        states = [part.scorer_state.get(name) for part in parts]
        kinds = {None if each is None else (each.dtype, each.shape[1], each.shape[3]) for each in states}
        counts = [0 if each is None else each.shape[2] for each in states]
        covered = all(count in (max(counts), part.seen) for count, part in zip(counts, parts, strict=True))
        if moves or len(kinds) > 1 or not covered:
            return False
    return True


def _row_span(part: LayerStore, row: int, stop: int) -> Span | None:
    """One row's columns before `stop`, which is not inside a span. None if there are none."""
    spans = [span.select([row * span.rows // part.rows]) for span in part.spans]
    if stop > (start := part.tail.offset):
        keys, values = (each[row : row + 1, :, : stop - start].clone() for each in part.tail.read())
        moved = Span.of(keys, values, start).compact()
        spans.append(replace(moved, columns=moved.column_table().flatten()))
    return reduce(Span.join, spans).compact() if spans else None


def _hidden(like: Span | None) -> Span:
    """For a row that has only padding where the others have spans: none of their slots, or one that the mask hides."""
    assert like is not None
    if like.columns is None:
        return like.narrow(0, 1).compact()
    return like.take(like.slot_table()[..., :0])


def _moved(span: Span, padding: int, stop: int) -> Span:
    """A row's span after its padding. A quantised row has a slot for each column, so its first fills that."""
    if span.columns is not None:
        return replace(span, stop=stop, columns=(span.columns.long() + padding).to(column_dtype(stop)))
    table = span.slot_table()
    return replace(span.take(torch.cat([table[..., :1].expand(-1, -1, stop - span.stop), table], 2)), stop=stop)


def _concatenated(spans: list[Span]) -> Span:
    """The rows of compact spans. Halving copies each slot a few times, and not once for each row."""
    if len(spans) == 1:
        return spans[0]
    first, second = _concatenated(spans[: len(spans) // 2]), _concatenated(spans[len(spans) // 2 :])
    second = second.to(first.slots.keys.device)
    columns, scores = (
        None if own is None or its is None else torch.cat([own, its])
        for own, its in ((first.columns, second.columns), (first.scores, second.scores))
    )
    slots, lengths = first.slots.join(second.slots), first.lengths + second.lengths
    return replace(Span.of_runs(slots, lengths, first.kv_heads, 0, first.stop, columns), scores=scores)


def _record(records: list[Record], rows: list[int]) -> Record:
    """A column can be reused if it can in every row that has a token there."""
    length = max(record.length for record in records)
    pads = [length - record.length for record in records]
    if len({record.rescaled for record in records}) > 1:
        raise CacheError("the model rescaled its positions for only some of the caches, so they cannot share a step")
    whole = Record(has_soft_prompt=any(record.has_soft_prompt for record in records), rescaled=records[0].rescaled)

    def stacked(tensors: list[Tensor]) -> Tensor:
        return torch.cat(
            [each.to(tensors[0].device).expand(count, -1) for each, count in zip(tensors, rows, strict=True)]
        )

    hashes = [record.folded_hash for record in records if record.folded_hash is not None]
    if len({(record.length, record.folded) for record in records}) == 1 and hashes:
        whole.length = whole.folded = records[0].folded
        whole.folded_hash = stacked(hashes)
    # A hash of first columns holds only where they are, so padding makes them unknown.
    known = [torch.nn.functional.pad(each.codes(), (each.folded - whole.folded, 0), value=UNKNOWN) for each in records]
    whole.add(
        stacked([torch.nn.functional.pad(each, (pad, 0), value=PAD) for each, pad in zip(known, pads, strict=True)])
    )
    for record, pad in zip(records, pads, strict=True):
        if record.fingerprint is not None and record.length > record.trusted:
            if whole.fingerprint is not None and (change := record.fingerprint.difference(whole.fingerprint)):
                raise CacheError(f"the caches differ in {change}; if that is meant, call trust() on each first")
            whole.fingerprint = record.fingerprint
        whole.unverified_from = min(whole.unverified_from, record.unverified_from + pad)
        whole.pinned = max(whole.pinned, record.pinned and record.pinned + pad)
        whole.media_stop = max(whole.media_stop, record.media_stop and record.media_stop + pad)
        whole.blocks += tuple((start + pad, stop + pad) for start, stop in record.blocks)
    whole.trusted = min(record.trusted and record.trusted + pad for record, pad in zip(records, pads, strict=True))
    offsets = [record.offsets for record in records if record.offsets is not None]
    whole.offsets = stacked(offsets) if len(offsets) == len(records) else None
    return whole
