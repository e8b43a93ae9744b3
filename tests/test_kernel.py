"""Attention over segments against a direct softmax, at sizes that reach each fast path."""

import pytest
import torch
from harness import close

from kvcompat.attention import fused, kernel
from kvcompat.attention.masks import Mask
from kvcompat.storage.segment import Segment

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    """So that long heads are cut in pieces on any machine."""
    monkeypatch.setattr(fused, "SHORTEST_CUT", 1024)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(threads)


def random(target, *shape):
    return torch.randn(shape).to(target.device, target.dtype)


def check(query, segments, keys, values, visible, mask):
    keys, values = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
    right = (query.float() @ keys.mT * 0.3).masked_fill(~visible, -torch.inf).softmax(3) @ values
    got = kernel.attend(query, segments, None if mask is None else Mask(mask), 0.3)
    real = visible.any(3, keepdim=True)
    close(got.where(real, 0), right.where(real, 0), TOLERANCE[query.dtype])


def causal(target, tokens, slots, starts):
    columns = torch.arange(slots)
    visible = (columns <= columns[-tokens:, None]) & (columns >= torch.tensor(starts)[:, None, None, None])
    return visible.to(target.device)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    "tokens, slots, starts",
    [
        (1, 2051, [0]),
        (1, 1800, [0, 1500, 1700]),
        (1, 4000, [3000, 0, 3900, 100, 2900]),
        (3, 1800, [0, 1500]),
        (40, 60, [0, 30]),
        (200, 200, [0, 150]),
    ],
)
def test_one_segment(target, tokens, slots, starts, additive):
    query, (keys, values) = random(target, len(starts), 6, tokens, 16), random(target, 2, len(starts), 3, slots, 16)
    visible = causal(target, tokens, slots, starts)
    mask = torch.where(visible, 0, torch.finfo(target.dtype).min).to(target.dtype) if additive else visible
    check(query, [Segment(keys, values, 0, slots)], keys, values, visible, mask)


@pytest.mark.parametrize("tokens, starts", [(1, [0] * 4), (1, [0, 0, 7, 1030]), (3, [0, 0, 7, 7]), (20, [0] * 4)])
@pytest.mark.parametrize("owners", [1, 2])
def test_a_shared_prefix(target, tokens, starts, owners):
    query = random(target, 4, 6, tokens, 16)
    prefix, tail = random(target, 2, owners, 3, 1027, 16), random(target, 2, 4, 3, 21, 16)
    keys, values = torch.cat([prefix.repeat_interleave(4 // owners, 1), tail], 3)
    visible = causal(target, tokens, 1048, starts)
    check(query, [Segment(*prefix, 0, 1027), Segment(*tail, 1027, 1048)], keys, values, visible, visible)


@pytest.mark.parametrize("counts", [[[5, 9, 2]], [[1300, 40, 700]]])
@pytest.mark.parametrize("tokens, starts", [(1, [0, 0]), (3, [0, 0]), (3, [0, 600])])
def test_ragged_heads(target, counts, tokens, starts):
    query, (keys, values) = random(target, 2, 6, tokens, 16), random(target, 2, 1, 3, 1400, 16)
    tail, kept = random(target, 2, 2, 3, 4, 16), torch.zeros(1, 3, 1400, dtype=torch.bool)
    for head, count in enumerate(counts[0]):
        kept[0, head, torch.randperm(1400)[:count]] = True
    kept, mask = kept.to(target.device), causal(target, tokens, 1404, starts)
    body = Segment(keys[kept], values[kept], 0, 1400, kept.nonzero()[:, 2].short(), counts)
    visible = mask & torch.nn.functional.pad(kept, (0, 4), value=True).repeat_interleave(2, 1)[:, :, None]
    whole = torch.cat([torch.stack([keys, values]).expand(-1, 2, -1, -1, -1), tail], 3)
    check(query, [body, Segment(*tail, 1400, 1404)], *whole, visible, mask)
