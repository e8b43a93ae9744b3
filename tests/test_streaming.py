"""RollingCache and SinkCache."""

import pytest
import torch
from harness import (
    attached,
    close,
    count_tokens,
    decoder,
    filled,
    full,
    generate,
    left_padded,
    pair,
    same,
    step,
    tokens,
    uncached,
)

import kvcompat
from kvcompat import CacheError, RollingCache, SinkCache

pytestmark = full
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


def in_window(history):
    return torch.cat([history[:, :2], history[:, 2:][:, -6:]], 1)


def test_rolling_takes_chunks_of_any_size_in_constant_memory():
    cache, (keys, values), start, sizes = RollingCache(window=8, sinks=2), pair(60), 0, set()
    for length in (1, 3, 5, 20, 1, 6, 7, 17):
        stop = start + length
        got = cache.update(keys[:, :, start:stop], values[:, :, start:stop], 0)
        kept = in_window(torch.arange(stop)[None])[0]
        assert torch.equal(got[0], keys[:, :, kept]) and torch.equal(got[1], values[:, :, kept])
        assert cache.get_seq_length() == stop
        start, _ = stop, sizes.add(cache.nbytes)
    assert sizes == {8 * 64}


def test_rolling_in_a_model_that_is_not_attached():
    model, ids = decoder(), tokens(5)
    same(generate(model, ids, RollingCache(8, 2), new=12), generate(attached(), ids, RollingCache(8, 2), new=12))
    for refused in (tokens(12), left_padded(tokens(5), tokens(3))):
        with pytest.raises(CacheError, match="attach"):
            generate(model, refused, RollingCache(8, 2), new=12)


@pytest.mark.parametrize(
    "family, changes",
    [
        ("Llama", {"max_position_embeddings": 8}),
        ("Llama", {"attn_implementation": "eager"}),
        ("Llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("Llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8}),
        ("Llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("Llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("Phi", {"partial_rotary_factor": 0.5}),
        ("Cohere", {"logit_scale": 1.0}),
        ("Mistral", {"sliding_window": 7}),
    ],
)
def test_sink_equals_a_forward_over_sinks_and_recent_tokens(family, changes):
    """Exact in one layer, where a key depends on its own token alone."""
    model, ids, cache = attached(family, num_hidden_layers=1, **changes), tokens(110), SinkCache(8, 2)
    got = torch.cat([step(model, chunk, cache) for chunk in ids.split([5, 1, 1, 1, 1, 90, 1, 1, 9], 1)], 1)
    reference = decoder(family, num_hidden_layers=1, **changes)
    close(got[:, :7], uncached(reference, ids[:, :7]))
    close(got[0, 7:], uncached(reference, torch.cat([in_window(ids[:, :stop]) for stop in range(8, 111)]))[:, -1])


@pytest.mark.parametrize("kind", [RollingCache, SinkCache])
def test_a_padded_row_equals_that_row_alone(kind):
    model, short = attached(), tokens(4, seed=2)
    together = generate(model, left_padded(tokens(90), short), kind(8, 2), new=12)
    close(torch.stack(together.scores)[:, 1:], torch.stack(generate(model, short, kind(8, 2), new=12).scores))


def test_rotation_error_does_not_build_up(target):
    model, ids = (
        kvcompat.attach(target.put(decoder(num_hidden_layers=1, initializer_range=0.1))),
        tokens(80).to(target.device),
    )
    cache = filled(model, ids[:, :20], SinkCache(8, 2))
    cache.layers[0].store.tail.counts[0] += 6 * 10**7  # as after that many more tokens; the ring stays where it was
    for at in range(20, 80):
        got = step(model, ids[:, at : at + 1], cache)
    close(got, uncached(model, in_window(ids))[:, -1:], 1e-4 if target.dtype == torch.float32 else 0.03)


def test_the_next_turn_of_a_stream_costs_only_its_tokens():
    model, cache = attached(), SinkCache(8, 2)
    ids = torch.cat([generate(model, tokens(20), cache).sequences, tokens(3, seed=4)], 1)
    right, fed = generate(model, ids, SinkCache(8, 2)), count_tokens(model)
    same(generate(model, ids, cache), right)
    assert fed == [4, 1, 1, 1, 1]
    other = tokens(40, seed=7)
    same(generate(model, other, cache), generate(model, other, SinkCache(8, 2)))


def test_refusals():
    with pytest.raises(CacheError, match="learned absolute positions"):
        step(attached("GPT2"), tokens(4), SinkCache(8, 2))
    with pytest.raises(CacheError, match="attach"):
        step(decoder(), tokens(4), SinkCache(8, 2))
    with pytest.raises(CacheError, match="window_length"):
        SinkCache(4, 4)
    with pytest.raises(CacheError, match="moved on"):
        filled(attached(), tokens(12), RollingCache(8)).crop(-1)
