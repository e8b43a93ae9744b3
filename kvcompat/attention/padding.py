"""Skip left padding on the CPU, by attending to a padded batch a row or two at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.attention.fused import CALL_COST
from kvcompat.attention.masks import Mask, lowest


class Part(NamedTuple):
    rows: slice
    start: int
    """The first column that any query of these rows sees."""
    bias: Tensor | None
    """From there on; None if it is nothing but causal."""


def parts(query: Tensor, keys: Tensor, mask: Mask, bias: Tensor) -> list[Part] | None:
    """None if the batch is best taken whole."""
    rows, heads, slots, width = keys.shape
    tokens = query.shape[2]
    reads = width * tokens
    if not query.is_cpu or (len(bias), bias.shape[2]) != (rows, tokens) or heads * slots * reads <= CALL_COST:
        return None
    if (key := (keys.shape, tokens, bias.dtype)) not in mask.plans:
        starts, plain = zip(*map(_span, mask.tensor[..., :slots]), strict=True)
        order, threads = sorted(range(rows), key=starts.__getitem__), torch.get_num_threads()

        def cost(groups: list[list[int]]) -> int:
            """In one step a thread takes whole heads, so too few of them leave threads idle."""
            busy = [len(each) * heads + (-len(each) * heads % threads if tokens == 1 else 0) for each in groups]
            return sum(CALL_COST + n * (slots - starts[each[0]]) * reads for n, each in zip(busy, groups, strict=True))

        def part(group: list[int]) -> Part:
            start, first, last = starts[group[0]], min(group), max(group)
            chosen = slice(first, last + 1, max(last - first, 1))  # any two rows are a view
            causal = all(plain[row] and starts[row] == start for row in group)
            return Part(chosen, start, None if causal else bias[chosen, :, :, start:].contiguous())

        sizes = (rows, 1, 2) if tokens == 1 else (rows, 1)
        best = min(([order[index : index + size] for index in range(0, rows, size)] for size in sizes), key=cost)
        mask.plans[key] = None if len(best) == 1 else [part(group) for group in best]
    plan: list[Part] | None = mask.plans[key]
    return plan


def _span(row: Tensor) -> tuple[int, bool]:
    """The first column that any query of the row sees, and whether, from there on, the mask is nothing but causal."""
    boolean = row.dtype == torch.bool
    visible = row if boolean else row > lowest(row.dtype)
    start = int(visible.flatten(0, 1).view(torch.uint8).amax(0).argmax())
    tokens, columns = row.shape[1:]
    rest = (row if boolean else row == 0)[:, :, start:]
    if tokens == 1:
        return start, bool(rest.all())
    if tokens != columns or visible[:, :start].any():
        return start, False
    causal = torch.ones(columns - start, columns - start, dtype=torch.bool).tril_().expand(len(row), -1, -1)
    return start, torch.equal(rest[:, start:], causal) and torch.equal(visible[:, start:, start:], causal)
