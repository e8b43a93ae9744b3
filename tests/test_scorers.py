"""Each scorer and allocation against a direct, slow statement of its paper's formula."""

import pytest
import torch
from harness import close

from kvcompat.compression import budgets, evidence
from kvcompat.compression.evidence import Evidence
from kvcompat.compression.methods import METHODS
from kvcompat.compression.scorers import h2o, kvzip

TOKENS, KV_HEADS, GROUP, SCALE = 70, 2, 3, 0.4


def shown(queries):
    keys, values, asked = *torch.randn(2, KV_HEADS, TOKENS, 8), torch.randn(KV_HEADS * GROUP, queries, 8)
    positions = torch.arange(TOKENS).expand(KV_HEADS, -1)
    return Evidence(keys, values, positions, asked, positions[0, TOKENS - queries :], SCALE, torch.zeros(2, TOKENS), 20)


def weights(given):
    """(kv_heads, group, queries, tokens), one softmax at a time."""
    result = torch.zeros(KV_HEADS * GROUP, len(given.query_positions), TOKENS)
    for head, queries in enumerate(given.queries):
        for index, position in enumerate(given.query_positions):
            result[head, index, : position + 1] = (
                given.keys[head // GROUP, : position + 1] @ queries[index] * SCALE
            ).softmax(0)
    return result.unflatten(0, (KV_HEADS, GROUP))


def best(scores, count):
    return [set(head.topk(count).indices.tolist()) for head in scores]


def test_streaming():
    assert best(METHODS["streaming"].score(shown(0)), 10) == [{0, 1, 2, 3, *range(64, 70)}] * 2


@pytest.mark.parametrize("method", ["snapkv", "pyramidkv"])
def test_snapkv(method):
    given, prefix = shown(32), TOKENS - 32
    votes = weights(given).sum(2).mean(1)[:, :prefix]
    pooled = torch.stack([votes[:, max(at - 3, 0) : at + 4].sum(1) / 7 for at in range(prefix)], 1)
    scores = METHODS[method].score(given)
    close(scores[:, :prefix], pooled, 1e-5)
    assert best(scores, 32) == [set(range(prefix, TOKENS))] * 2


def test_h2o(monkeypatch):
    monkeypatch.setattr(evidence, "_BLOCK_NUMBERS", 1)
    given = shown(TOKENS)._replace(earlier=torch.rand(2, TOKENS))
    total = given.earlier + weights(given).sum(2).mean(1)
    close(h2o.tally(given), total, 1e-5)
    heavy = best(total[:, :-10], 10)
    assert best(h2o.score(given._replace(earlier=total)), 20) == [each | set(range(60, 70)) for each in heavy]


def test_tova():
    given = shown(1)
    close(METHODS["tova"].score(given)[:, :-1], weights(given).mean((0, 1, 2))[:-1].expand(2, -1), 1e-6)


def test_knorm():
    given = shown(0)
    close(METHODS["knorm"].score(given), -given.keys.square().sum(2).sqrt(), 1e-5)


def test_keydiff():
    given = shown(0)
    anchors = [(head / head.norm(dim=1, keepdim=True)).mean(0) for head in given.keys]
    right = [
        [-torch.cosine_similarity(key, anchor, 0) for key in head]
        for head, anchor in zip(given.keys, anchors, strict=True)
    ]
    close(METHODS["keydiff"].score(given), torch.tensor(right), 1e-5)


def test_kvzip():
    queries, (sinks, chunk, repeated) = torch.randn(6, 150, 8), torch.randn(2, 4 + 30 + 150, 8).split([4, 30, 150], 1)
    right = torch.zeros(2, 30)
    for head in range(6):
        for index in range(150):
            keys = torch.cat([sinks, chunk, repeated[:, : index + 1]], 1)[head // GROUP]
            right[head // GROUP] = right[head // GROUP].maximum((keys @ queries[head, index] * SCALE).softmax(0)[4:34])
    close(kvzip.peak_attention(queries, sinks, chunk, repeated, SCALE), right, 1e-5)


@pytest.mark.parametrize("length", [1, 128, 129, 2000])
def test_kvzip_scores_every_token_once(length):
    scored = [each for *_, part in kvzip.chunks(length, kvzip.Prompts([], [])) for each in range(length)[part]]
    assert scored == list(range(length))


def test_attention_is_never_built_whole():
    keys, positions = torch.randn(1, 4000, 4), torch.arange(4000)
    given = Evidence(keys, keys, positions[None], keys, positions, 1.0, torch.zeros(1, 4000), 1)
    assert max(block.numel() for block in given.attention()) < 4000 * 4000 / 10


def test_allocations():
    scores = [torch.rand(2, 100) + layer / 2 for layer in range(3)]
    counts = {
        name: [kept.sum(1).tolist() for kept in each(scores, 30, 10)] for name, each in budgets.ALLOCATIONS.items()
    }
    assert counts["uniform"] == [[30, 30]] * 3
    assert counts["pyramid"] == [[49, 49], [30, 30], [11, 11]]  # 10 + (39, 20, 20 / beta)
    assert counts["shared"][0] == [1, 1] and sum(map(sum, counts["shared"])) == 180
    kept, flat = torch.stack(budgets.shared(scores, 30, 10))[1:], torch.stack(scores)[1:]
    assert flat[kept].min() > flat[~kept].max()
