"""`ratio=`: the bits, and the number of slots, that make a cache so many times smaller than in bfloat16."""

from collections.abc import Callable

from torch import Tensor

from kvcompat.compression.choice import oldest_visible
from kvcompat.compression.encoding import as_they_are
from kvcompat.storage.codec import QuantConfig
from kvcompat.storage.layer import LayerStore, column_dtype

TOLERANCE = 0.01
"""The search ends at a size that is this close."""
_MOST_TRIES = 8


def bits_for(ratio: float) -> int | tuple[int, int] | None:
    """Fewer bits leave room for more tokens. These recall most at each size."""
    return None if ratio < 3 else 8 if ratio < 6 else 4 if ratio <= 24 else (4, 3)


def bfloat16_bytes(stores: list[LayerStore], tokens: int) -> int:
    """The size of one row of `tokens` tokens, without those that have left a sliding window."""
    shapes = [(store.heads, min(tokens, store.seen - oldest_visible(store))) for store in stores if store.heads]
    return sum(2 * held * heads * (key_width + value_width) for (heads, key_width, value_width), held in shapes)


def row_bytes(stores: list[LayerStore], row: int, kept: list[Tensor], config: QuantConfig | None) -> int:
    """The size of a row whose layers keep these (kv_heads, slots) of their tails.

    It is measured and not worked out, as the numbers decide whether scales take two bytes or four.
    """
    total = 0
    for store, own in zip(stores, kept, strict=True):
        keys, values = (each[row] for each in store.tail.read())
        own = own.expand(keys.shape[:2])
        total += as_they_are(config, keys, values, own).nbytes + int(own.sum()) * column_dtype(store.seen).itemsize
    return total


def slots_for(wanted: float, size: Callable[[int], int], guess: int, most: int) -> int:
    """The number of slots a head, from 1 to `most`, whose `size` is nearest to `wanted`. A secant search."""
    sizes: dict[int, int] = {}
    slots, last_slots, last_size = guess, 0, 0
    while slots not in sizes and len(sizes) < _MOST_TRIES:
        sizes[slots] = found = size(slots)
        if abs(found - wanted) <= TOLERANCE * wanted or found == last_size:
            break
        step = (wanted - found) * (slots - last_slots) / (found - last_size)
        last_slots, last_size = slots, found
        slots = min(max(slots + (round(step) or (1 if found < wanted else -1)), 1), most)
    return min(sizes, key=lambda each: abs(sizes[each] - wanted))
