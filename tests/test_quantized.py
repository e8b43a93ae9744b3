"""KIVI's layout, really packed."""

import types

import pytest
import torch
import transformers
from harness import attached, close, decoder, filled, full, generate, left_padded, pair, step, tokens, uncached

from kvcompat import CacheError, QuantizedCache

pytestmark = full


def rounded(groups, bits):
    low = groups.amin(-1, keepdim=True)
    step_size = ((groups.amax(-1, keepdim=True) - low) / (2**bits - 1)).half().float()
    return ((groups - low.half()) / step_size).round().clamp(0, 2**bits - 1) * step_size + low.half()


@pytest.mark.parametrize("bits", [8, 4, 3, 2, (4, 3), (2, 8)], ids=str)
def test_keys_by_channel_and_values_by_token(bits):
    cache, (keys, values) = QuantizedCache(bits, 32, 16), pair(16 + 256, width=64)
    key_bits, value_bits = bits if isinstance(bits, tuple) else (bits, bits)
    keys[..., 3] *= 100
    assert torch.equal(cache.update(keys, values, 0)[0], keys)  # the step that writes them sees them as they are
    old_keys, old_values = keys[:, :, :256].mT.unflatten(3, (8, 32)), values[:, :, :256].unflatten(3, (2, 32))
    close(cache.key_cache[0], torch.cat([rounded(old_keys, key_bits).flatten(3).mT, keys[:, :, 256:]], 2), 1e-4)
    close(cache.value_cache[0], torch.cat([rounded(old_values, value_bits).flatten(3), values[:, :, 256:]], 2), 1e-4)
    assert cache.nbytes == pytest.approx(2 * 2 * 64 * (256 * (key_bits + value_bits + 2) / 16 + 16 * 4), rel=0.01)


def test_each_token_is_quantised_once():
    cache = QuantizedCache(2, 4, 4)
    cache.update(*pair(22, width=6), 0)
    early = [side[:, :, :15].clone() for side in cache[0]]
    cache.truncate(15)
    for _ in range(30):
        cache.update(*pair(1, width=6), 0)
    assert all(torch.equal(side[:, :, :15], before) for side, before in zip(cache[0], early, strict=True))
    assert cache.layers[0].store.tail.length < 8


def test_constant_and_huge_numbers_survive():
    cache, (keys, _) = QuantizedCache(8, 4, 0), pair(8)
    cache.update(keys * 1e6, torch.ones_like(keys), 0)
    close(cache.key_cache[0] / 1e6, keys, 0.05)
    close(cache.value_cache[0], torch.ones_like(keys), 0)


def test_rollback_into_the_packed_part():
    model, ids = decoder(), tokens(200)
    cache = filled(model, ids, QuantizedCache(nbits=8, q_group_size=8, residual_length=8))
    cache.crop(-50)
    close(step(model, ids[:, 150:151], cache), uncached(model, ids)[:, 150:151], 0.2)


@pytest.mark.parametrize("bits", [3, (4, 3), (3, 8)], ids=str)
def test_decoding_reads_three_bits_and_pairs(bits):
    model, ids, stock = attached(), tokens(301), transformers.DynamicCache()
    cache = filled(model, ids[:, :300], QuantizedCache(bits, 8, 8))
    for layer, (keys, values) in enumerate(cache):
        stock.update(keys, values, layer)
    close(step(model, ids[:, 300:], cache), step(decoder(), ids[:, 300:], stock))


@pytest.mark.parametrize("build", [decoder, attached])
def test_a_padded_row_equals_that_row_alone(build):
    model, short = build(), tokens(21, seed=2)
    together = generate(model, left_padded(tokens(50), short), QuantizedCache(2, 8, 4), new=12)
    close(
        torch.stack(together.scores)[:, 1:],
        torch.stack(generate(model, short, QuantizedCache(2, 8, 4), new=12).scores),
        0.02,
    )


def test_the_arguments_of_transformers_classes():
    old = types.SimpleNamespace(backend="quanto", nbits=2, axis_key=0, q_group_size=16, residual_length=5, device="cpu")
    config = decoder().config
    caches = QuantizedCache("hqq", config, 2, 0, 0, 16, 5), QuantizedCache(old), QuantizedCache(cache_config=vars(old))
    assert {(each.nbits, each.q_group_size, each.residual_length) for each in caches} == {(2, 16, 5)}
    for bad in (
        {"nbits": 5},
        {"nbits": (4, 3, 2)},
        {"nbits": (4, None)},
        {"q_group_size": 0},
        {"residual_length": -1},
        {"groups": 2},
    ):
        with pytest.raises(CacheError, match=next(iter(bad))):
            QuantizedCache(**bad)


RANGES = {
    "far from zero": lambda noise: 300 + noise / 20,
    "tiny": lambda noise: noise * 1e-6,
    "past float16": lambda noise: noise * 1e20,
    "all of float16": lambda noise: (noise.clamp(-1, 1) * 65504).half(),
}


@pytest.mark.parametrize("bits", [8, 4, 3, 2])
@pytest.mark.parametrize("kind", RANGES)
def test_the_error_is_within_a_step_of_any_range(kind, bits):
    cache, states = QuantizedCache(bits, 32, 0), RANGES[kind](torch.randn(1, 2, 128, 32))
    cache.update(states, states, 0)
    step_size = (states.double().max() - states.double().min()) / (2**bits - 1)
    for side in cache[0]:
        assert (side.double() - states.double()).abs().max() <= step_size


def test_a_constant_keeps_the_precision_of_float16():
    cache, states = QuantizedCache(2, 32, 0), torch.full((1, 2, 128, 32), 0.1)
    cache.update(states, states, 0)
    close(cache.key_cache[0], states, 0.1 * 2**-11)


def test_tokens_that_replace_padding_keep_their_keys():
    model, cache = attached(initializer_range=0.15), QuantizedCache(8, 4, 4)
    generate(model, left_padded(tokens(40), tokens(5)), cache)
    ids = left_padded(tokens(40), tokens(36, seed=2))
    got = generate(model, ids, cache, new=2)
    assert cache.last_reuse.reused >= 4
    close(got.scores[1][1:], uncached(model, got.sequences[1:, 4:-1])[:, -1], 0.1)
