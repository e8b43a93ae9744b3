"""Make the slots that a layer keeps: as they are or quantised, and refitted if there are reference queries."""

from typing import NamedTuple

from torch import Tensor

from kvcompat.compression import matching
from kvcompat.compression.choice import Candidates, oldest_visible
from kvcompat.storage.codec import Codec, Packed, Plain, QuantConfig
from kvcompat.storage.layer import LayerStore


class References(NamedTuple):
    """What one row of a layer is refitted to."""

    queries: Tensor
    """(kv_heads, count, head_dim)"""
    scale: float


def as_they_are(config: QuantConfig | None, keys: Tensor, values: Tensor, kept: Tensor) -> Codec:
    """The (kv_heads, slots) `kept` slots of one row, head after head."""
    if config is None:
        return Plain(keys[kept], values[kept])
    return Packed.of(keys[kept], values[kept], kept.sum(1).tolist(), config)


def encode(
    store: LayerStore,
    kept: Tensor,
    configs: list[QuantConfig | None],
    references: list[References | None],
    non_pad_mask: Tensor | None,
) -> Codec:
    """The tail's slots among the (rows, kv_heads, slots) `kept` candidates. Each list has an item for each row."""
    keys, values = store.tail.read()
    frozen, rows = kept.shape[2] - keys.shape[2], []
    held = Candidates.of(store, non_pad_mask) if any(references) else None
    for row, (config, own) in enumerate(zip(configs, references, strict=True)):
        if held is None or own is None:
            rows.append(as_they_are(config, keys[row], values[row], kept[row, :, frozen:]))
        else:
            slots, visible = (held.keys[row], held.values[row]), held.columns[row] >= oldest_visible(store)
            rows.append(matching.fit(own.queries, *slots, kept[row], own.scale, config, visible, frozen))
    return _joined(rows)


def _joined(rows: list[Codec]) -> Codec:
    """By halves, so that the copying is not quadratic in the rows."""
    half = len(rows) // 2
    return _joined(rows[:half]).join(_joined(rows[half:])) if half else rows[0]
