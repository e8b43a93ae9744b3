"""One allocation for every batch, eager and compiled."""

import pytest
import torch
import transformers
from harness import (
    PAD,
    close,
    decoder,
    filled,
    full,
    generate,
    generates_right,
    pair,
    same,
    since,
    static,
    step,
    t5,
    tokens,
    uncached,
    whisper,
)
from torch._dynamo.testing import CompileCounterWithBackend

import kvcompat
from kvcompat import CacheError, StaticCache
from kvcompat.adapters.loading import Calls

pytestmark = full


def test_one_allocation_serves_every_smaller_batch():
    model = decoder()
    cache, seen = static(model, 16, rows=8), set()
    assert isinstance(cache, transformers.StaticCache)
    for rows in (2, 8, 4, 1):
        generates_right(model, tokens(6, rows, seed=rows), cache)
        assert cache.layers[0].keys.shape == (rows, 2, 10, 8)
        seen.add((cache.layers[0].keys.data_ptr(), cache.nbytes))
        cache.reset()
    assert len(seen) == 1


@pytest.mark.parametrize(
    "args, named",
    [
        ((4, 16), {}),
        ((4, 16, "cpu", torch.float32), {}),
        ((4,), {"max_cache_len": 16}),
        ((), {"batch_size": 4, "max_cache_len": 16, "device": "cpu"}),
        ((16,), {"max_batch_size": 4}),
        ((16, False), {"max_batch_size": 4}),
    ],
)
def test_the_arguments_of_every_release(args, named):
    cache = kvcompat.HybridCache(decoder().config, *args, **named)
    assert (cache.max_batch_size, cache.max_cache_len, cache.get_max_length()) == (4, 16, 16)


@pytest.mark.parametrize("named", [{"max_cache_len": 0}, {"max_batch_size": -1}, {"max_length": 4}, {"config": None}])
def test_bad_arguments(named):
    with pytest.raises(CacheError, match=next(iter(named))):
        StaticCache(**{"config": decoder().config, **named})


@pytest.mark.parametrize("spare", [0, 4])
@pytest.mark.parametrize("build", [whisper, t5])
def test_encoder_decoders_at_shrinking_batches(build, spare):
    model = build()
    cache = kvcompat.EncoderDecoderCache(static(model, 16, 8), static(model, 10 + spare, 8))
    for rows in (8, 4, 2, 1):
        ids = tokens(4, rows, seed=rows)
        source = torch.randn(rows, 8, 20) if build is whisper else tokens(10 - rows, rows)
        step(model, source, cache, decoder_input_ids=ids[:, :3])
        got = step(model, source, cache, decoder_input_ids=ids[:, 3:])
        close(got, uncached(model, source, decoder_input_ids=ids)[:, 3:])
        cache.reset()


@pytest.mark.parametrize("attach", [False, True])
@pytest.mark.parametrize(
    "rows, length, setting", [(1, 6, "max_cache_len"), (3, 1, "max_batch_size"), (2, 6, "max_cache_len")]
)
def test_overflow_is_refused_and_changes_nothing(rows, length, setting, attach):
    model, ids = kvcompat.attach(decoder()) if attach else decoder(), tokens(8)
    cache = filled(model, ids[:, :6], static(model, 8, rows=2))
    with pytest.raises(CacheError, match=setting):
        step(model, tokens(length, rows), cache)
    close(step(model, ids[:, 6:], cache), uncached(model, ids)[:, 6:])


def test_eager_steps_attend_to_the_live_length(monkeypatch):
    model, widths, sdpa = decoder(), [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, *args, **kwargs):
        widths.append(key.shape[2])
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    generate(model, tokens(6), static(model, 512), new=3)
    assert widths == [6, 6, 7, 7, 8, 8]


def test_a_mask_of_the_whole_allocation():
    model, ids = decoder(), tokens(6)
    mask = torch.full((1, 1, 6, 16), torch.finfo(torch.float32).min).triu(1)
    close(step(model, ids, static(model, 16), attention_mask=mask), uncached(model, ids))


def test_cache_position_rolls_back():
    model, ids = decoder(), tokens(9)
    if not (extra := Calls(model).cache_position(4, 9, "cpu")):
        pytest.skip("this release has no cache_position")
    cache = filled(model, torch.cat([ids[:, :4], tokens(3, seed=5)], 1), static(model))
    close(step(model, ids[:, 4:], cache, **extra), uncached(model, ids)[:, 4:])


def test_sliding_layers_hold_only_their_window():
    model, cache = decoder("Mistral", sliding_window=4), static(decoder("Mistral", sliding_window=4), 64, rows=1)
    generates_right(model, tokens(9), cache, new=12)
    assert cache.nbytes == 4 * 256


def poisoned(model):
    cache = static(model, 24, rows=4)
    for layer in (0, 1):
        cache.update(*(each * torch.nan for each in pair(24, rows=4, width=8)), layer)
    cache.reset()
    return cache


def decode(model, forward, cache, ids):
    """A prompt in eager code, and then one token at a time through `forward`."""
    calls = Calls(model)
    cache.reset()
    step(model, ids[:, :5], cache)
    logits = [
        forward(
            ids[:, at : at + 1].clone(), **calls.cached(cache), **calls.cache_position(at, at + 1, ids.device)
        ).logits.clone()
        for at in range(5, ids.shape[1])
    ]
    return torch.cat(logits, 1)


def compiled(function, backend="eager", **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


@pytest.mark.slow
@pytest.mark.parametrize("family, changes, attach", [("Llama", {}, False), ("Mistral", {"sliding_window": 4}, True)])
def test_one_compilation_for_each_batch_size_and_no_nan_from_earlier(family, changes, attach):
    model = kvcompat.attach(decoder(family, **changes)) if attach else decoder(family, **changes)
    cache, (forward, counter) = poisoned(model), compiled(model, dynamic=False)
    for rows in (4, 1, 4, 1):
        ids = tokens(9 + rows, rows, seed=counter.frame_count)
        close(decode(model, forward, cache, ids), uncached(model, ids)[:, 5:])
        assert type(cache.get_seq_length()) is int and cache.get_seq_length() == 9 + rows
    assert counter.frame_count == 2


@pytest.mark.slow
@pytest.mark.parametrize("family, changes", [("Llama", {}), ("Mistral", {"sliding_window": 4})])
def test_generate_with_a_compiled_forward(family, changes):
    model, reference = decoder(family, **changes), decoder(family, **changes)
    cache, counts = poisoned(model), []
    model.forward, counter = compiled(model.forward)
    for seed in range(3):
        ids = tokens(6, rows=2, seed=seed)
        ids[1, :2] = PAD
        same(generate(model, ids, cache, new=4 + seed), generate(reference, ids, new=4 + seed))
        counts.append(counter.frame_count)
        cache.reset()
    assert counts == [2, 2, 2]  # the prompt, and a step


@pytest.mark.slow
@since("4.53")
def test_compiled_layers_in_an_eager_model():
    model, ids = decoder(), tokens(12)
    cache, right = static(model), uncached(model, ids)[:, 5:]
    for layer in model.model.layers:
        layer.forward, counter = compiled(layer.forward)
    close(decode(model, model, cache, ids), right)
    assert counter.frame_count <= 3


@pytest.mark.slow
def test_inductor_runs_and_never_overwrites(target):
    if target.device == "cpu" and target.dtype != torch.float32:
        pytest.skip("one precision is enough for inductor on the CPU")
    model, ids = target.put(decoder(num_hidden_layers=1, initializer_range=0.1)), tokens(9).to(target.device)
    cache = static(model, 8)
    torch.compiler.reset()
    forward = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    tolerance = 1e-3 if target.dtype == torch.float32 else 0.1
    close(decode(model, forward, cache, ids[:, :8]), uncached(model, ids)[:, 5:8], tolerance)
    if target.device == "cpu":  # on CUDA a failed assertion ends the process's use of the device
        held = cache.layers[0].keys.clone()
        with pytest.raises(
            RuntimeError, match="max_cache_len" if torch.__version__ >= "2.13" else "max_cache_len|index"
        ):
            forward(ids[:, 8:].clone(), **Calls(model).cached(cache), **Calls(model).cache_position(8, 9, "cpu"))
        assert torch.equal(cache.layers[0].keys, held)


@pytest.mark.slow
def test_compiled_whisper():
    model = whisper()
    cache, calls = kvcompat.EncoderDecoderCache(static(model, 16), static(model, 14)), Calls(model)
    forward, counter = compiled(model, dynamic=False)
    for rows in (2, 1, 2):
        ids, audio = tokens(5, rows), torch.randn(rows, 8, 20)
        options = {"encoder_outputs": (model.get_encoder()(audio)[0],), **calls.cached(cache)}
        cache.reset()
        model(decoder_input_ids=ids[:, :2], **options)
        for at in (2, 3, 4):
            got = forward(
                decoder_input_ids=ids[:, at : at + 1].clone(), **options, **calls.cache_position(at, at + 1, "cpu")
            )
        close(got.logits, uncached(model, audio, decoder_input_ids=ids)[:, 4:])
    assert counter.frame_count == 2
