"""A run of keys and values that attention can read where it lies."""

from typing import NamedTuple

import torch
from torch import Tensor


class Segment(NamedTuple):
    """A segment may have fewer rows than the batch: each of its rows then serves a run of consecutive rows."""

    keys: Tensor
    """(rows, kv_heads, slots, head_dim), or (slots, head_dim) with one head after another if `counts` is set."""
    values: Tensor
    start: int
    stop: int
    """The range of the attention mask that the slots come from."""
    columns: Tensor | None = None
    """Each slot's column, -1 if it is empty; None if the slots are the whole range."""
    counts: list[list[int]] | None = None
    """How many slots each head of each row has, if they differ."""
    gaps: bool = False
    """Whether any slot is empty."""

    def padded(self) -> "Segment":
        """The same as a rectangle, with the empty slots first."""
        if self.counts is None:
            return self
        assert self.columns is not None
        slots = slot_table(self.counts, self.keys.device)
        columns = spread(self.columns, slots).long().masked_fill(slots < 0, -1)
        return Segment(spread(self.keys, slots), spread(self.values, slots), self.start, self.stop, columns, gaps=True)


def slot_table(counts: list[list[int]], device: torch.device) -> Tensor:
    """For (rows, kv_heads, most slots), the index in a flat run of slots; -1 before each head's first."""
    sizes = torch.tensor(counts)
    back = torch.arange(-max(map(max, counts)), 0)
    slots = sizes.flatten().cumsum(0).view_as(sizes)[..., None] + back
    return slots.masked_fill(back < -sizes[..., None], -1).to(device, non_blocking=True)


def spread(flat: Tensor, slots: Tensor) -> Tensor:
    """Lay a flat run of slots out by a `slot_table`. An empty slot repeats one of its own head, so it is finite."""
    filler = slots[..., -1:].clamp(min=0)
    return flat.index_select(0, torch.where(slots < 0, filler, slots).flatten()).unflatten(0, slots.shape)  # type: ignore[no-untyped-call, no-any-return]


def for_rows(tensor: Tensor, rows: int) -> Tensor:
    """A segment's tensor with one row for each row of the batch."""
    if tensor.shape[0] in (1, rows):
        return tensor.expand(rows, *tensor.shape[1:])
    return tensor.repeat_interleave(rows // tensor.shape[0], 0)


def join(segments: list[Segment], rows: int) -> tuple[Tensor, Tensor]:
    """The keys and the values of rectangular segments, each as one tensor."""
    keys, values = [for_rows(each.keys, rows) for each in segments], [for_rows(each.values, rows) for each in segments]
    return (keys[0], values[0]) if len(segments) == 1 else (torch.cat(keys, 2), torch.cat(values, 2))
