"""Replayed and compiled decoding steps, under `attach(model, fast=True)`. A CPU replays through a stand-in."""

import gc
import pickle
import weakref

import pytest
import torch
import transformers
from harness import (
    CACHES,
    close,
    count_tokens,
    decoder,
    filled,
    full,
    generate,
    generates_right,
    left_padded,
    same,
    since,
    static,
    step,
    tokens,
    uncached,
)

import kvcompat
from kvcompat.adapters.loading import Calls
from kvcompat.attaching import replay
from kvcompat.caches import captured
from kvcompat.kernels import dispatch, graphs

pytestmark = full
PADDED = left_padded(tokens(14), tokens(9, seed=2))
LOSSY = {
    "quantized": lambda model: kvcompat.QuantizedCache(4, 8, 2),
    "keep": CACHES["keep"],
    "keep-bits": CACHES["keep-bits"],
    "budget": lambda model: kvcompat.CompressedCache(model, "keydiff", budget=64),
}


def fast(family="Llama", **changes):
    return kvcompat.attach(decoder(family, **changes), fast=True)


def as_without(model, ids, make, **options):
    """The same logits as with ordinary steps."""
    got = generate(model, ids, make(model), **options)
    same(got, generate(kvcompat.attach(model, fast=False), ids, make(model), **options))


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", ["dynamic", "static"])
def test_replayed_steps_run_none_of_the_model(name, beams, replayed):
    model = fast()
    cache, passes = CACHES[name](model), count_tokens(model)
    after = []
    watch = transformers.LogitsProcessorList([lambda _, scores: after.append(len(passes)) or scores])
    got = generate(model, PADDED, cache, new=16, num_beams=beams, logits_processor=watch)
    assert (replayed.captures, replayed.replays) == (1, 14) and after[1] < after[2] == after[-1]
    same(got, generate(decoder(), PADDED, new=16, num_beams=beams, use_cache=False))
    if beams == 1:
        generates_right(model, torch.cat([got.sequences, tokens(1, 2)], 1), cache, decoder(), new=1)
        assert cache.last_reuse.reused == 29


def test_on_a_gpu(target, monkeypatch):
    if target.device != "cuda":
        pytest.skip("concerns CUDA")
    model, ids, made = target.put(fast(initializer_range=0.1)), PADDED.to(target.device), []
    monkeypatch.setitem(graphs.CAPTURES, "cuda", lambda *work: made.append(1) or graphs.capture_cuda(*work))
    got = generate(model, ids, new=24, output_logits=True)
    mask = (got.sequences != 0).long()
    mask[:, ids.shape[1] :] = 1
    right = uncached(model, got.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    close(torch.stack(got.logits, 1), right[:, ids.shape[1] - 1 : -1], 1e-3 if target.dtype == torch.float32 else 0.1)
    assert made == [1]


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_rows_that_share_a_long_prompt(options, replayed):
    cache = kvcompat.DynamicCache()
    generates_right(fast(), tokens(300), cache, decoder(), new=10, **options)
    assert cache.layers[0].store.spans and (replayed.captures, replayed.replays) == (1, 7)


def test_padded_questions_on_one_context(replayed):
    model, context = fast(), tokens(300)
    cache = filled(model, context, kvcompat.DynamicCache())
    ids = left_padded(*(torch.cat([context, tokens(length, seed=length)], 1) for length in (2, 5)))
    generates_right(model, ids, cache, decoder(), new=8)
    assert cache.layers[0].store.shift and replayed.replays == 6


def test_padding_inside_a_row(replayed):
    ids = tokens(14, rows=2)
    ids[1, 4:7] = 0
    generates_right(fast(), ids, kvcompat.DynamicCache(), decoder(), new=8)
    assert replayed.replays == 6


def test_a_full_tail_grows_between_replays(replayed, monkeypatch):
    monkeypatch.setattr(captured, "RESERVE", 8)
    generates_right(fast(), PADDED, kvcompat.DynamicCache(), decoder(), new=50)
    assert replayed.captures > 1 and replayed.replays == 48


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", LOSSY)
def test_sealing_and_evicting_between_replays(name, beams, replayed):
    as_without(fast(), left_padded(tokens(70), tokens(66, seed=2)), LOSSY[name], new=22, num_beams=beams)
    seals = name in ("quantized", "budget")
    assert (replayed.captures > 1) == seals
    if not (seals and beams > 1):  # reordering beams moves the spans that each has sealed for itself
        assert replayed.replays - replayed.captures >= 12


@since("4.56")
@pytest.mark.parametrize("name", ["dynamic", "configured", "static"])
@pytest.mark.parametrize("family", ["Mistral", "Qwen2"])
def test_sliding_windows(family, name, replayed):
    """A static layer whose window has filled runs eagerly."""
    sizes = {"sliding_window": 20} | ({"use_sliding_window": True, "max_window_layers": 1} if family == "Qwen2" else {})
    model = fast(family, **sizes)
    generates_right(model, PADDED, CACHES[name](model), decoder(family, **sizes), new=14)
    assert replayed.replays == (5 if name == "static" else 12)


@pytest.mark.parametrize("name", CACHES)
def test_conformance(name, replayed):
    model = fast(initializer_range=0.15)
    report = kvcompat.verify(model, lambda: CACHES[name](model))
    assert report, str(report)
    assert bool(replayed.replays) == (name not in ("offloaded", "rolling", "sink", "budget"))


def test_a_short_generation_captures_nothing(replayed, monkeypatch):
    monkeypatch.setattr(replay, "PATIENCE", 8)
    generate(fast(), PADDED, new=10)
    assert not replayed.captures
    generate(fast(), PADDED, new=12)
    assert replayed.replays == 2


def test_a_cache_that_keeps_moving_is_captured_ever_more_rarely(replayed, monkeypatch):
    monkeypatch.setattr(replay, "PATIENCE", 1)
    as_without(fast(), PADDED, lambda model: kvcompat.QuantizedCache(8, 3, 2), new=40)
    assert 1 < replayed.captures < 13 / 2  # it seals 13 times


def with_a_hook():
    model = fast()
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


def counting_in_python():
    """Its positions come from the cache's length, whatever `generate` passes."""
    model = decoder()
    forward = model.model.forward
    model.model.forward = lambda **inputs: forward(**{**inputs, "position_ids": None, "cache_position": None})
    return kvcompat.attach(model, fast=True, trust_hooks=True)


def reading_a_value():
    model = decoder()
    model.model.norm.register_forward_hook(lambda _, __, output: output * (1 + output.flatten().tolist()[0] ** 2))
    return kvcompat.attach(model, fast=True, trust_hooks=True)


def rescaling():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    return fast(max_position_embeddings=16, rope_scaling=rope)


def routing():
    choice = (
        {"experts_implementation": "eager"}
        if hasattr(transformers.PreTrainedModel, "set_experts_implementation")
        else {}
    )
    return fast("Mixtral", num_local_experts=4, **choice)


@pytest.mark.parametrize(
    "build",
    [
        with_a_hook,
        counting_in_python,
        reading_a_value,
        rescaling,
        routing,
        lambda: fast(attn_implementation="eager"),
        lambda: kvcompat.attach(decoder()),
    ],
)
def test_what_a_replay_would_miss_runs_eagerly(build, replayed):
    got = generate(build(), tokens(12), new=8)
    assert not replayed.captures
    same(got, generate(kvcompat.attach(build(), fast=False), tokens(12), new=8))


def test_a_hook_that_is_added_between_steps_sees_the_rest(replayed):
    model, seen = fast(), []

    def add_hook(ids, scores):
        if ids.shape[1] == 12 + 5:
            model.lm_head.register_forward_hook(lambda *_: seen.append(1))
        return scores

    generate(model, tokens(12), new=10, logits_processor=transformers.LogitsProcessorList([add_hook]))
    assert (replayed.replays, len(seen)) == (4, 4)


@pytest.mark.parametrize("fault", ["differs", "failed"])
def test_a_faulty_graph_is_not_believed(fault, replayed, monkeypatch):
    def capture(work, device):
        right = replayed(work, device)
        return (lambda: [each * 1.02 for each in right()]) if fault == "differs" else 1 / 0

    monkeypatch.setitem(graphs.CAPTURES, "cpu", capture)
    with pytest.warns(UserWarning, match=f"kvcompat's replay of a step {fault}") as said:
        generates_right(fast(), PADDED, kvcompat.DynamicCache(), decoder(), new=8)
    assert sum("replay" in str(each.message) for each in said) == 1 and replayed.captures == 1


def test_the_graph_goes_when_generate_returns(replayed, monkeypatch):
    made = []

    def capture(work, device):
        made.append(weakref.ref(graph := replayed(work, device)))
        return graph

    monkeypatch.setitem(graphs.CAPTURES, "cpu", capture)
    gc.disable()
    try:
        generate(fast(), PADDED, cache := kvcompat.DynamicCache())
        assert cache and [each() for each in made] == [None]
    finally:
        gc.enable()


def test_a_tensor_that_was_handed_out_does_not_change(replayed):
    model, cache, held = fast(), kvcompat.DynamicCache(), []

    def look(_, scores):
        held.append((keys := cache.layers[0].keys, keys.clone()))
        return scores

    options = {"new": 8, "num_beams": 3}
    got = generate(model, tokens(9), cache, logits_processor=transformers.LogitsProcessorList([look]), **options)
    same(got, generate(decoder(), tokens(9), use_cache=False, **options))
    assert len(held) == 8 and all(torch.equal(*each) for each in held)


@since("4.53")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_fast", [False, True])
def test_a_compiled_step_reads_only_the_live_slots(is_fast, backend, monkeypatch):
    if backend == "inductor" and not is_fast:
        pytest.skip("test_static.py covers this")
    torch.compiler.reset()
    model, ids, read = pickle.loads(pickle.dumps(kvcompat.attach(decoder(), fast=is_fast))), tokens(12, rows=2), []
    right, cache = uncached(model, ids), filled(model, ids[:, :8], static(model))
    attend = dispatch.attend
    monkeypatch.setattr(dispatch, "attend", lambda *call: read.append(call[1].keys.shape[2]) or attend(*call))
    forward = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
    for at in range(8, 12):
        where = {"position_ids": torch.tensor([[at]]), **Calls(model).cache_position(at, at + 1, ids.device)}
        close(step(forward, ids[:, at : at + 1], cache, **where), right[:, at : at + 1])
    assert read == ([9, 9, 10, 10, 11, 11, 12, 12] if is_fast else [])
