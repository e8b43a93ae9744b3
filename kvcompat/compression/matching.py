"""Attention Matching (Zweiger et al. 2026, arXiv:2602.16284): kept slots that stand in for the evicted ones too.

The reference queries are a sample of those of kvzip's repetition. Each head's kept keys are rounded against them.
Its values are then refitted by ridge regression, so that attention over the kept slots gives those queries the outputs
that attention over all slots gave, and are rounded last. The paper's bias for each key is left out.

Everything here is for one row of one layer: keys and values are (kv_heads, slots, head_dim), and masks are
(kv_heads, slots).
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvcompat.compression.rounding import round_keys
from kvcompat.storage.codec import Codec, KeyGrid, Packed, Plain, QuantConfig

MIN_QUERIES, MAX_QUERIES = 512, 8192
"""A key-value head has about one reference query for each repeated token, within these bounds."""
FULL_SHARE = 1 / 3
"""Where a larger share of the text stays, there are fewer queries in proportion: less is lost, and time is bounded."""
RIDGE = 0.02
"""The pull toward the original values. One query that attends to a single slot has the weight 1."""
BLOCK = 512
"""The most values that are solved for at once. This keeps the regression's time linear in the kept slots."""

_NEGLIGIBLE = -20.0
"""Lower log-weights are raised to this, because products of denormal numbers are very slow on CPUs."""


def sample_queries(queries: Tensor, kv_heads: int, tokens: int, share: float = 0) -> Tensor:
    """The (kv_heads, count, head_dim) reference queries among one chunk's (heads, chunk tokens, head_dim).

    `tokens` is the length of the whole text that is repeated, and `share` how much of it will stay. The sample is
    spread evenly over the chunk, and takes the heads of a group in turn. It is a copy. The samples of all chunks,
    joined along axis 1, are the input of `fit`.
    """
    (heads, length, width), thinning = queries.shape, FULL_SHARE / min(max(share, FULL_SHARE), 1)
    group, wanted = heads // kv_heads, min(max(round(tokens * thinning), MIN_QUERIES), MAX_QUERIES)
    count = min(-(-length * wanted // tokens), length * group)
    index = torch.arange(count, device=queries.device)
    return queries.detach().reshape(kv_heads, group, length, width)[:, index % group, index * length // count]


@torch.no_grad()
def fit(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    kept: Tensor,
    scale: float,
    config: QuantConfig | None = None,
    visible: Tensor | None = None,
    frozen: int = 0,
) -> Codec:
    """The slots `kept[:, frozen:]`, head after head, fitted to the reference `queries` and quantised by `config`.

    `visible` marks the slots that the next token would see if nothing were evicted: not padding, empty slots or those
    behind a sliding window. By default all are. The first `frozen` slots are those of earlier evictions, as they are
    stored. The kept ones among them take their part of the attention but do not change, and the others are ignored.
    """
    new = kept[:, frozen:]
    counts, slots = new.sum(1).tolist(), Plain(keys[:, frozen:][new], values[:, frozen:][new])
    if not queries.shape[1] or not sum(counts):
        return slots if config is None else Packed.of(slots.keys, slots.values, counts, config)
    original = torch.ones_like(kept) if visible is None else visible | kept
    original[:, :frozen] = kept[:, :frozen]

    with torch.autocast(keys.device.type, enabled=False):
        stored_keys = slots.keys.float()
        if config is not None:
            grid = KeyGrid.of(stored_keys, counts, config)
            zero, step = grid.by_slot(len(stored_keys))
            codes = round_keys(stored_keys, zero, step, counts, config.key_bits, queries)
            stored_keys = zero + codes * step

        fitted = []
        for head, new_keys in enumerate(stored_keys.split(counts)):  # type: ignore[no-untyped-call]
            own_values = values[head, kept[head]]
            if len(new_keys) and (config is not None or not torch.equal(original[head], kept[head])):
                targets = _attend(queries[head], keys[head, original[head]], values[head, original[head]], scale)
                own_keys = torch.cat([keys[head, :frozen][kept[head, :frozen]].float(), new_keys])
                own_values = _refit(queries[head].float() * scale, own_keys, own_values, targets, len(new_keys))
            fitted.append(own_values[len(own_values) - len(new_keys) :])

    if config is None:
        return Plain(slots.keys, torch.cat(fitted))
    return Packed.of_key_codes(codes, grid, torch.cat(fitted), config)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """One head's outputs, in float32. They are computed in the model's dtype, where torch's kernels are fastest."""
    queries, keys, values = (each.to(values.dtype).contiguous()[None, None] for each in (queries, keys, values))
    return sdpa(queries, keys, values, scale=scale)[0, 0].float()


def _refit(queries: Tensor, keys: Tensor, values: Tensor, targets: Tensor, free: int) -> Tensor:
    """One head's values, with the last `free` changed so that attention brings the scaled `queries` near `targets`.

    The slots are solved for in blocks, each against the error that those before it leave. A block whose system
    overflows or cannot be factored keeps its values.
    """
    fitted = values.to(torch.float32, copy=True)
    lse, errors = torch.empty_like(targets[:, :1]), torch.empty_like(targets)
    rows = max(MAX_QUERIES * BLOCK // len(keys), 1)
    for start in range(0, len(queries), rows):
        some = slice(start, start + rows)
        logits = queries[some] @ keys.T
        peak = logits.amax(1, keepdim=True)
        weights = _exp(logits, peak)
        total = weights.sum(1, keepdim=True)
        lse[some], errors[some] = peak + total.log(), targets[some] - weights @ fitted / total

    blocks = -(-free // BLOCK)
    for own_keys, own_values in zip(*(each[-free:].tensor_split(blocks) for each in (keys, fitted)), strict=True):
        weights = _exp(queries @ own_keys.T, lse)
        gram = weights.T @ weights
        gram.diagonal().add_(RIDGE)
        factor, failed = torch.linalg.cholesky_ex(gram)
        change = torch.cholesky_solve(weights.T @ errors, factor)
        change = torch.where((failed == 0) & (own_values + change).to(values.dtype).isfinite().all(), change, 0)
        own_values += change
        errors -= weights @ change
    return fitted.to(values.dtype)


def _exp(logits: Tensor, offset: Tensor) -> Tensor:
    """`exp(logits - offset)`, in place."""
    return logits.sub_(offset).clamp_(min=_NEGLIGIBLE).exp_()
