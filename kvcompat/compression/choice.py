"""Choose, one row at a time so that no row depends on its neighbours, which candidates each layer keeps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.compression.budgets import Allocation
from kvcompat.compression.evidence import Evidence
from kvcompat.compression.methods import Method
from kvcompat.errors import CacheError
from kvcompat.kernels.reference import joined
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tensors import for_rows

Resize = Callable[[int, int, Callable[[int, int], list[Tensor]]], int]
"""(row, its target, the allocation of its scores) -> a better target."""


class Candidates(NamedTuple):
    """All that a layer holds, as (rows, kv_heads, slots): the slots of its spans, and then those of its tail."""

    keys: Tensor
    values: Tensor
    columns: Tensor
    """-1 in an empty slot, and for padding."""
    scores: Tensor
    """From the last eviction; 0 for newer tokens."""

    @classmethod
    def of(cls, store: LayerStore, non_pad_mask: Tensor | None = None) -> "Candidates":
        keys, values, columns = joined(store.segmented(), store.seen)
        scores, start = torch.zeros_like(columns, dtype=torch.float32), 0
        for span in store.spans:
            stop = start + max(span.lengths)
            scores[..., start:stop], start = (
                0 if span.scores is None else for_rows(span.spread(span.scores), store.rows),
                stop,
            )
        if non_pad_mask is not None:
            visible = non_pad_mask.to(columns.device)[:, None].take_along_dim(columns.clamp(min=0), 2)
            columns = columns.masked_fill(~visible, -1)
        return cls(keys, values, columns, scores)


def oldest_visible(store: LayerStore) -> int:
    """The first column that the next token attends to."""
    return 0 if store.sliding_window is None else max(store.seen - store.sliding_window + 1, 0)


def choose(
    stores: list[LayerStore],
    method: Method,
    allocation: Allocation,
    targets: list[int | None],
    non_pad_mask: Tensor | None,
    repeated: list[Tensor] | None,
    resize: Resize | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """For each layer, which (rows, kv_heads, slots) candidates stay, and the scores to carry forward.

    `targets` has each row's average slots a head, or None to keep all. `repeated` has each layer's scores for its tail.
    """
    scored = []
    for index, store in enumerate(stores):  # one layer at a time is dequantised
        held = Candidates.of(store, non_pad_mask)
        if repeated is not None:
            held.scores[..., held.scores.shape[2] - repeated[index].shape[2] :] = repeated[index]
        rows = [_score(store, held, row, method, target, non_pad_mask) for row, target in enumerate(targets)]
        scored.append(
            (torch.stack(rows).mean(1, keepdim=True) if store.keys_transformed else torch.stack(rows), held.scores)
        )
    kept = [scores > -torch.inf for scores, _ in scored]
    for row, target in enumerate(targets):
        if target is not None:
            allocate = partial(allocation, [each[row] for each, _ in scored])
            slots = target if resize is None else resize(row, target, allocate)
            for layer, chosen in zip(kept, allocate(slots, method.window), strict=True):
                layer[row] = chosen
    return [(layer.expand_as(carried), carried) for layer, (_, carried) in zip(kept, scored, strict=True)]


def _score(
    store: LayerStore, held: Candidates, row: int, method: Method, target: int | None, non_pad_mask: Tensor | None
) -> Tensor:
    columns = held.columns[row]
    scores = torch.zeros_like(held.scores[row])
    used = (columns >= 0).any(0).nonzero()[:, 0]
    if len(used) and (target is not None or method.tally is not None):
        slots = slice(int(used[0]), None) if len(used) + int(used[0]) == columns.shape[1] else used
        keys, values, positions, earlier = (each[row][:, slots] for each in held)
        queries = store.scorer_state["queries"][row] if "queries" in store.scorer_state else keys[:, :0]
        own = torch.arange(store.seen - queries.shape[1], store.seen, device=keys.device)
        if non_pad_mask is not None:
            asked = non_pad_mask[row].to(own.device)[own]
            queries, own = queries[:, asked], own[asked]
        evidence = Evidence(
            keys, values, positions, queries, own, store.scale, earlier, target or 0, store.sliding_window
        )
        if method.tally is not None:
            held.scores[row][:, slots] = tallied = method.tally(evidence)
            evidence = evidence._replace(earlier=tallied)
        if target is not None:
            result = method.score(evidence)
            if not isinstance(result, Tensor) or result.shape != positions.shape:
                found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
                raise CacheError(
                    f"a scorer must return a (kv_heads, slots) tensor, {tuple(positions.shape)}, not {found}"
                )
            if (result.isnan() & (positions >= 0)).any():
                raise CacheError("the scorer returned NaN for a token, so the tokens cannot be ranked")
            scores[:, slots] = result.to(scores).nan_to_num(nan=torch.finfo(scores.dtype).min)
    return scores.masked_fill(columns < oldest_visible(store), -torch.inf)
