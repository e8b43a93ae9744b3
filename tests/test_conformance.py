"""Every cache, in every kind of model, on every device and precision, against the uncached forward pass."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from harness import (
    CACHES,
    before,
    close,
    decoder,
    every_cache,
    filled,
    full,
    generate,
    linear_hybrid,
    since,
    static,
    step,
    t5,
    tokens,
    uncached,
    whisper,
)

import kvcompat
from kvcompat.adapters.release import within

FAMILIES = [
    pytest.param(lambda: decoder(attn_implementation="eager"), id="eager", marks=full),
    pytest.param(lambda: decoder("Mistral", sliding_window=6), id="sliding", marks=full),
    pytest.param(lambda: decoder("Phi", partial_rotary_factor=0.5), id="partial-rotary", marks=full),
    pytest.param(
        lambda: decoder(
            "Gemma2", head_dim=8, sliding_window=6, attn_logit_softcapping=2.0, attn_implementation="eager"
        ),
        id="hybrid-softcap",
        marks=since("4.53"),
    ),
    pytest.param(
        lambda: decoder("GptOss", head_dim=8, sliding_window=6, num_local_experts=2, num_experts_per_tok=2),
        id="attention-sinks",
        marks=since("4.55"),
    ),
    pytest.param(linear_hybrid, id="linear", marks=since("5.14")),
]


def passes(model, make, *skips):
    """Every check passes, but for `skips` and those that do not apply to this kind of model."""
    report = kvcompat.verify(model, lambda: make(model))
    assert report, str(report)
    skips += () if hasattr(model, "kvcompat") else ("reuse", "shared")
    skips += ("padding", "batch", "shared") if model.config.is_encoder_decoder else ()
    # A budget has evicted since those tokens, unless every layer's window is below it.
    skips += ("rollback",) if make is CACHES["budget"] and model.config.model_type != "mistral" else ()
    assert {check.name for check in report.checks if check.status == "skip"} == set(skips), str(report)
    return {check.name: check.detail for check in report.checks}


def cannot_roll_back(model, name):
    """A linear-attention layer cannot, nor a static one that has slid past its window."""
    is_linear = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    slides = getattr(model.config, "sliding_window", None) and name == "static"
    return ["rollback"] if is_linear or slides else []


@every_cache
def test_on_each_device_and_precision(make, target):
    passes(target.put(decoder(initializer_range=0.15)), make)


@full
@pytest.mark.parametrize("name", ["dynamic", "repeat", "static", "quantized"])
def test_attached(name, target):
    details = passes(kvcompat.attach(target.put(decoder(initializer_range=0.15))), CACHES[name])
    assert details["reuse"] == ("reused 14 and 18 tokens" if name == "quantized" else "reused 12 and 16 tokens")
    assert (details["shared"] == "reused 128 tokens") == (name in ("dynamic", "repeat"))


@pytest.mark.parametrize("build", FAMILIES)
@pytest.mark.parametrize("name", ["configured", "static", "rolling", "sink", "keep", "budget"])
def test_in_each_kind_of_model(build, name):
    passes(model := build(), CACHES[name], *cannot_roll_back(model, name))


@pytest.mark.parametrize("build", FAMILIES)
@pytest.mark.parametrize("name", ["configured", "static"])
def test_attached_in_each_kind_of_model(build, name):
    passes(model := kvcompat.attach(build()), CACHES[name], *cannot_roll_back(model, name))


@full
@pytest.mark.parametrize("build", [whisper, t5])
@pytest.mark.parametrize("attach", [False, True])
@pytest.mark.parametrize("make", [CACHES["dynamic"], static], ids=["dynamic", "static"])
def test_encoder_decoder(build, make, attach):
    model = kvcompat.attach(build()) if attach else build()
    passes(model, lambda model: kvcompat.EncoderDecoderCache(make(model), make(model)), *["reuse"] * (build is whisper))


@full
@before("4.53")
@pytest.mark.parametrize("name", ["dynamic", "static"])
def test_a_hybrid_model_that_cuts_its_masks(name):
    model = decoder("Gemma2", head_dim=8, sliding_window=6, attn_implementation="eager")
    results = {check.name: check.status for check in kvcompat.verify(model, lambda: CACHES[name](model)).checks}
    assert results.pop("chunks") == "refused"
    assert set(results.values()) <= {"pass", "skip"}


@pytest.mark.parametrize(
    "family, sizes, release",
    [
        ("Bloom", {}, "4.48"),
        ("Mpt", {"d_model": 32}, "4.57"),
        ("XGLM", {"init_std": 0.3}, "4.57"),
        ("Bert", {}, "4.57"),
    ],
)
def test_a_static_cache_in_a_model_that_makes_its_own_mask(family, sizes, release):
    if not within(release):
        pytest.skip(f"needs transformers {release}")
    passes(decoder(family, is_decoder=True, **sizes), static)


def continuation(model, cache):
    return torch.cat([step(model, tokens(1, seed=seed), cache) for seed in range(3)])


@every_cache
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_is_independent(make, duplicate):
    model = decoder()
    cache = filled(model, tokens(14), make(model))
    twin = duplicate(cache)
    first = continuation(model, cache)
    cache.reset()
    filled(model, tokens(20, seed=9), cache)
    assert type(twin) is type(cache)
    close(continuation(model, twin), first, 1e-5)


@every_cache
def test_temporary_undoes_everything(make):
    model = decoder()
    cache = filled(model, tokens(14), make(model))
    right = continuation(model, copy.deepcopy(cache))
    with pytest.raises(ZeroDivisionError), cache.temporary():
        step(model, tokens(9, rows=3), cache)
        with cache.temporary():
            cache.reset()
        assert cache.get_seq_length() == 23
        raise ZeroDivisionError
    assert cache.get_seq_length() == 14
    close(continuation(model, cache), right, 1e-5)


@every_cache
def test_one_row_serves_many(make):
    model, questions = decoder(), tokens(3, rows=3, seed=5)
    cache = filled(model, tokens(14), make(model))
    alone = torch.cat([step(model, question[None], copy.deepcopy(cache)) for question in questions])
    close(step(model, questions, cache), alone)


@every_cache
def test_reset_equals_fresh(make):
    model = decoder()
    cache = filled(model, tokens(14, rows=2), make(model))
    cache.reset()
    assert not cache
    assert cache.get_seq_length() == cache.seen_tokens == 0
    close(*(torch.stack(generate(model, tokens(11, seed=4), each).scores) for each in (cache, make(model))), 0)


@every_cache
def test_filled_in_inference_mode_and_continued_outside(make):
    model = decoder()
    right = continuation(model, filled(model, tokens(14), make(model)))
    with torch.inference_mode():
        cache = filled(model, tokens(14), make(model))
    close(continuation(model, cache), right, 1e-5)


@every_cache
def test_a_batch_that_does_not_fit_changes_nothing(make):
    model = decoder()
    cache = filled(model, tokens(14, rows=2), make(model))
    right = step(model, tokens(1, rows=2), copy.deepcopy(cache))
    with pytest.raises(kvcompat.CacheError, match="2 rows"):
        step(model, tokens(1, rows=3), cache)
    close(step(model, tokens(1, rows=2), cache), right, 1e-5)


@every_cache
def test_an_interrupted_pass_is_rolled_back_or_named(make):
    model, ids = decoder(), tokens(12)
    cache = filled(model, ids[:, :8], make(model))
    right = step(model, ids[:, 8:], copy.deepcopy(cache))

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        step(model, ids[:, 8:], cache)
    hook.remove()
    if cache.get_seq_length() != 8:
        with pytest.raises(kvcompat.CacheError, match=r"stopped before layer 1|interrupted") as refusal:
            step(model, ids[:, 8:], cache)
        if "reset()" in str(refusal.value):
            cache.reset()
            filled(model, ids[:, :8], cache)
    # What a quantised layer rounded in the failed pass stays rounded.
    close(step(model, ids[:, 8:], cache), right, 0.05 if isinstance(cache, kvcompat.QuantizedCache) else 1e-5)


@every_cache
def test_a_deleted_cache_is_freed_without_the_collector(make):
    model = decoder()
    generate(model, tokens(14), make(model), num_beams=2)  # what transformers sets up once may hold frames
    gc.collect()
    gc.disable()
    try:
        cache = make(model)
        generate(model, tokens(14), cache, num_beams=2)
        alive = [weakref.ref(each) for each in (cache, cache.layers[0].store)]
        del cache
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


@every_cache
def test_repr_says_what_is_held(make):
    model = decoder()
    cache = filled(model, tokens(14), make(model))
    assert repr(cache).startswith(type(cache).__name__)
    assert f"layers=2, rows=1, tokens=14, nbytes={cache.nbytes:,}" in repr(cache)


@since("5.14")
@pytest.mark.parametrize("attach", [False, True])
def test_linear_attention_state_serves_many_rows_and_refuses_rollback(attach):
    model, ids = kvcompat.attach(linear_hybrid()) if attach else linear_hybrid(), tokens(9)
    cache = filled(model, ids[:, :6], kvcompat.DynamicCache(config=model.config))
    with pytest.raises(kvcompat.CacheError, match="temporary"):
        cache.truncate(3)
    with cache.temporary():
        close(step(model, ids[:, 6:7].expand(3, -1), cache), uncached(model, ids)[:, 6:7].expand(3, -1, -1))
    close(step(model, ids[:, 6:7], cache), uncached(model, ids)[:, 6:7])


@since("5.5")
def test_linear_attention_without_config_names_the_fix():
    with pytest.raises(kvcompat.CacheError, match=r"config=model\.config"):
        step(linear_hybrid(), tokens(4), kvcompat.DynamicCache())
