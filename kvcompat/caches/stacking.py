"""Put the rows of several caches into one, padded on the left."""

import torch
from torch import Tensor

from kvcompat.adapters.layer import Layer
from kvcompat.caches.state import CacheState
from kvcompat.errors import CacheError
from kvcompat.reuse.codes import PAD
from kvcompat.reuse.record import Record
from kvcompat.storage.layer import LayerStore


def fill(whole: CacheState, parts: list[CacheState]) -> None:
    """`whole` must be empty."""
    length = max(part.seen for part in parts)
    if len({len(part.layers) for part in parts}) > 1 or not all(
        part.rows and not part.invalid_reason for part in parts
    ):
        raise CacheError("the caches must all hold tokens, from one model")
    for index, layers in enumerate(zip(*(part.layers for part in parts), strict=True)):
        whole.extend_to(index)
        if not all(isinstance(layer, Layer) and layer.store.lossless for layer in layers):
            raise CacheError("only layers that keep their keys and values as they are can be stacked")
        fill_layer(whole.layers[index].store, [layer.noted_store() for layer in layers], length)
    whole.record = _record([part.synced_record(part.seen) for part in parts], [part.rows for part in parts])


def fill_layer(whole: LayerStore, parts: list[LayerStore], length: int) -> None:
    if not any(part.rows for part in parts):  # it reads another layer's keys
        return
    if len({part.heads for part in parts}) > 1:
        raise CacheError("the caches have heads of different shapes, so they are not from one model")
    width = length - whole.tail.first_visible(length)
    held = [part.read(part.seen - width) for part in parts]
    keys, values = (torch.cat([each.to(own[0]) for each in own]) for own in zip(*held, strict=True))
    whole.tail.load(keys, values, length)


def _record(records: list[Record], rows: list[int]) -> Record:
    """A column can be reused if it can in every row that has a token there."""
    length = max(record.length for record in records)
    pads = [length - record.length for record in records]
    whole = Record(has_soft_prompt=any(record.has_soft_prompt for record in records))

    def stacked(tensors: list[Tensor]) -> Tensor:
        return torch.cat(
            [each.to(tensors[0].device).expand(count, -1) for each, count in zip(tensors, rows, strict=True)]
        )

    whole.add(
        stacked(
            [
                torch.nn.functional.pad(each.codes(), (pad, 0), value=PAD)
                for each, pad in zip(records, pads, strict=True)
            ]
        )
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
