"""`kvcompat.stack`: each row of the batch goes on as its own cache would have."""

import copy

import pytest
import torch
from harness import (
    PAD,
    attached,
    close,
    decoder,
    every_cache,
    filled,
    full,
    generate,
    left_padded,
    pair,
    same,
    since,
    step,
    tokens,
    uncached,
)
from stored import after, linear

import kvcompat
from kvcompat import CacheError, CompressedCache, DynamicCache, QuantizedCache, RollingCache, stack

pytestmark = full


def go_on(model, cache, ids, new):
    """The logits of the last `new` tokens of left-padded `ids`, fed one at a time."""
    mask = (ids != PAD).long()
    positions, logits = (mask.cumsum(1) - 1).clamp(min=0), []
    for stop in range(ids.shape[1] - new + 1, ids.shape[1] + 1):
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, stop - 1 : stop]}
        logits.append(step(model, ids[:, stop - 1 : stop], cache, **inputs))
    return torch.cat(logits, 1)


def check(model, caches, texts, new=6):
    """The parts go on after the batch has, which shows that they were left as they were."""
    texts = [after(text, new, seed) for seed, text in enumerate(texts)]
    got = go_on(model, stack(caches), left_padded(*texts), new)
    close(got, torch.cat([go_on(model, cache, text, new) for cache, text in zip(caches, texts, strict=True)]))
    return got, texts


def texts_of(*lengths):
    return [tokens(length, seed=seed) for seed, length in enumerate(lengths)]


@every_cache
@pytest.mark.parametrize("lengths", [(24, 13, 17), (3, 21), (12, 12)], ids=str)
def test_every_cache(make, lengths):
    model, texts = attached(), texts_of(*lengths)
    caches = [filled(model, text, make(model)) for text in texts]
    if getattr(caches[0], "budget", None) and min(lengths) < caches[0].budget:
        with pytest.raises(CacheError, match="CompressedCache"):  # one has yet to be compressed, and to get scores
            stack(caches)
    else:
        check(model, caches, texts)


@pytest.mark.parametrize("build", [decoder, lambda: decoder("Mistral", sliding_window=6), linear])
def test_against_the_uncached_forward(build):
    model, texts = kvcompat.attach(build()), texts_of(15, 2, 9)
    got, texts = check(model, [filled(model, text, DynamicCache(config=model.config)) for text in texts], texts)
    close(got, torch.cat([uncached(build(), text)[:, -6:] for text in texts]))


@pytest.mark.parametrize("build", [decoder, linear])
def test_generate_reuses_the_batch(build):
    model, texts = kvcompat.attach(build()), texts_of(15, 9)
    batch = stack([filled(model, text, DynamicCache(config=model.config)) for text in texts])
    ids = left_padded(*(after(text, 3) for text in texts))
    same(generate(model, ids, batch), generate(build(), ids, use_cache=False))
    assert batch.last_reuse.computed == 3


@pytest.mark.parametrize(
    "make", [lambda model: QuantizedCache(2, 4, 3), lambda model: CompressedCache(model, "keydiff", keep=0.5, bits=4)]
)
def test_a_stack_of_stacks_is_not_quantised_again_and_can_be_saved(make, tmp_path):
    model, texts = attached(), texts_of(14, 25, 9)
    caches = [filled(model, text, make(model)) for text in texts]
    stack([stack(caches[::2]), caches[1]]).save(tmp_path / "batch")
    batch = kvcompat.load(tmp_path / "batch")
    for row, cache in enumerate([caches[0], caches[2], caches[1]]):
        own, its = cache.layers[0].store.read(0), batch.layers[0].store.read(25 - cache.get_seq_length())
        assert all(torch.equal(one[0], other[row]) for one, other in zip(own, its, strict=True))


def test_compressed_caches_that_have_decoded_unequally():
    model, texts = attached(), texts_of(20, 16)

    def decoded(**settings):
        caches = [
            filled(model, text[:, :-n], CompressedCache(model, **settings))
            for text, n in zip(texts, (1, 4), strict=True)
        ]
        return [filled(model, text[:, -n:], cache) for text, n, cache in zip(texts, (1, 4), caches, strict=True)]

    check(model, decoded(method="keydiff", keep=0.5), texts)
    with pytest.raises(CacheError, match=r"CompressedCache.*\[1, 4\]"):
        stack(decoded(method="keydiff", keep=0.5, bits=8))


def test_quantised_caches_in_different_places_of_a_group_are_refused():
    model = decoder()
    caches = [filled(model, text, QuantizedCache(4, 8, 4)) for text in texts_of(20, 16)]
    step(model, tokens(1), caches[0])
    with pytest.raises(CacheError, match=r"QuantizedCache.*\[5, 4\]"):
        stack(caches)


def test_a_ring_that_has_turned_is_reused_only_where_its_tokens_are_known():
    model = attached()
    for lengths, reused in (((20, 20), 20), ((20, 14), 0)):
        texts = texts_of(*lengths)
        batch, ids = (
            stack([filled(model, text, RollingCache(8, 2)) for text in texts]),
            left_padded(*(after(text, 2) for text in texts)),
        )
        right, trusted = generate(model, ids, RollingCache(8, 2)), copy.copy(batch).trust()
        same(generate(model, ids, batch), right)
        same(generate(model, ids, trusted), right)
        assert (batch.last_reuse.reused, trusted.last_reuse.reused) == (reused, 20)


@since("4.56")
def test_what_cannot_be_stacked():
    model, other = attached(), attached(num_key_value_heads=1)
    cache, both = filled(model, tokens(5), DynamicCache()), kvcompat.EncoderDecoderCache(DynamicCache(), DynamicCache())
    both.self_attention_cache.update(*pair(3), 0)
    for caches, message in (
        ([], "list"),
        ([cache, DynamicCache()], "hold tokens"),
        ([cache, filled(other, tokens(5), DynamicCache())], "one model"),
        ([cache, filled(model, tokens(5), QuantizedCache())], "one class"),
        ([filled(model, tokens(5), QuantizedCache(bits)) for bits in (4, 8)], "settings"),
        ([both, both], "EncoderDecoderCache"),
    ):
        with pytest.raises(CacheError, match=message):
            stack(caches)


@pytest.mark.parametrize("with_mask", [False, True])
def test_an_attached_forward_pass_needs_neither_mask_nor_positions(with_mask):
    model, texts, new = attached(), [tokens(9), tokens(4, seed=2)], tokens(3, rows=2, seed=3)
    batch = stack([filled(model, text, DynamicCache()) for text in texts])
    mask = torch.cat([left_padded(*texts), new], 1).ne(PAD).long()
    for index in range(3):
        got = step(
            model, new[:, index, None], batch, **({"attention_mask": mask[:, : 10 + index]} if with_mask else {})
        )
        rows = [torch.cat([text, own[None, : index + 1]], 1) for text, own in zip(texts, new, strict=True)]
        close(got, torch.cat([uncached(model, row)[:, -1:] for row in rows]))
