"""What transformers, its exporters and other devices expect of a cache."""

import pytest
import torch
import transformers
from harness import (
    attached,
    close,
    decoder,
    filled,
    full,
    generate,
    generates_right,
    left_padded,
    pair,
    since,
    static,
    step,
    tokens,
    uncached,
)
from transformers import cache_utils

import kvcompat
from kvcompat import CacheError, DynamicCache
from kvcompat.adapters.release import within

pytestmark = full


@pytest.mark.parametrize("name", [name for name in kvcompat.__all__ if name.endswith("Cache")])
def test_each_class_derives_from_its_namesake(name):
    # Up to 4.52 Mistral leaves the window out of its mask for a SlidingWindowCache.
    if not hasattr(cache_utils, name) or (name == "SlidingWindowCache" and not within("4.53")):
        pytest.skip("not in this release")
    assert issubclass(getattr(kvcompat, name), getattr(cache_utils, name))


@since("4.57")
def test_static_layers():
    cache = static(decoder(), 8, rows=None)
    sliding = static(decoder("Mistral", sliding_window=4)).layers[0]
    assert isinstance(cache.layers[0], cache_utils.StaticLayer) and isinstance(
        sliding, cache_utils.StaticSlidingWindowLayer
    )
    assert not isinstance(cache.layers[0], cache_utils.DynamicLayer)
    cache.early_initialization(3, 2, 8, torch.float32, "cpu")
    allocation = cache.layers[0].keys
    assert allocation.shape == (3, 2, 8, 8) and not cache
    assert filled(decoder(), tokens(5, rows=3), cache).layers[0].keys.data_ptr() == allocation.data_ptr()
    assert kvcompat.Cache(layers=[cache_utils.StaticLayer(8)]).is_compileable


@since("4.57")
@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot export the masks of transformers")
@pytest.mark.parametrize("strict", [False, True])
def test_the_wrapper_for_executorch(strict, monkeypatch):
    from transformers.integrations import executorch

    monkeypatch.setattr(executorch, "StaticCache", kvcompat.StaticCache)
    model, ids = decoder(), tokens(4)
    model.generation_config.cache_implementation, model.generation_config.use_cache = "static", True
    wrapper = executorch.TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=8, device="cpu")
    assert isinstance(wrapper.static_cache, kvcompat.StaticCache)

    def inputs(column):
        return {"input_ids": ids[:, column : column + 1].clone(), "cache_position": torch.tensor([column])}

    program = torch.export.export(wrapper, (), inputs(0), strict=strict).module()
    for _ in range(2):  # position 0 starts it again
        close(torch.cat([program(**inputs(column)) for column in range(4)], 1), uncached(model, ids))


@pytest.mark.parametrize("kind, name", [("static", "StaticCache"), ("quantized", "QuantizedCache")])
def test_cache_implementation_gives_ours(kind, name):
    ids = left_padded(tokens(9), tokens(5, seed=2))
    got = generate(attached(), ids, cache_implementation=kind, num_beams=2)
    assert [type(value) for value in got.values()].count(getattr(kvcompat, name)) == 1
    close(torch.stack(got.scores), torch.stack(generate(decoder(), ids, num_beams=2).scores))


def test_an_unknown_quantization_backend():
    with pytest.raises(CacheError, match="backend 'abacus'"):
        kvcompat.QuantizedCache("abacus", decoder().config)


def test_rows_can_be_chosen_by_a_tuple():
    cache = DynamicCache([pair(2, rows=3)])
    keys = cache.layers[0].keys
    cache.batch_select_indices((0, 2))
    assert torch.equal(cache.layers[0].keys, keys[::2])


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 6}], ids=["full", "sliding"])
@pytest.mark.parametrize("attach", [False, True])
def test_drafts_with_a_static_cache(changes, attach):
    model, ids = decoder("Mistral", **changes), tokens(5).repeat(1, 3)
    for drafts in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": decoder(num_hidden_layers=1)}):
        got = generate(kvcompat.attach(model) if attach else model, ids, static(model, 64), new=10, **drafts)
        close(torch.stack(got.scores, 1), uncached(model, got.sequences)[:, 14:-1])


@pytest.mark.slow
def test_a_compiled_step_that_reallocates_keeps_the_length():
    model, ids = decoder(), tokens(7)
    cache = filled(model, ids[:, :6], static(model, 16, rows=None))
    torch.compiler.reset()
    position = {} if within("5.4") else {"cache_position": torch.tensor([6])}
    got = step(torch.compile(model, backend="eager", fullgraph=True), ids[:, 6:].repeat(2, 1), cache, **position)
    close(got, uncached(model, ids)[:, 6:].expand(2, -1, -1))
    assert cache.get_seq_length() == 7


def test_static_caches_that_generate_must_not_compile():
    model = decoder()
    cache = static(model)
    assert cache.is_compileable and not kvcompat.OffloadedStaticCache(model.config, 8).is_compileable
    model.config._attn_implementation = "flash_attention_2"
    assert not cache.is_compileable


@pytest.mark.parametrize("family", ["Falcon", "GPTJ", "StableLm"])
def test_padded_rows_on_a_shared_start_in_the_models_own_attention(family):
    changes = {"rotary_dim": 4} if family == "GPTJ" else {"partial_rotary_factor": 0.5} if family == "StableLm" else {}
    ids = left_padded(*(torch.cat([tokens(280), tokens(length, seed=length)], 1) for length in (20, 15)))
    generates_right(attached(family, **changes), ids, None, decoder(family, **changes))


def test_nothing_asks_the_device_for_float64():
    """MPS has none. The angles of a SinkCache are float64, but are made from numbers on the host."""
    model = attached()

    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            from_model = any(each is own for each in args[:1] for own in (*model.buffers(), *model.parameters()))
            assert not (from_model and getattr(result, "dtype", None) == torch.float64)
            return result

    with NoFloat64():
        assert generate(model, tokens(12), kvcompat.SinkCache(8, 2)).sequences.shape == (1, 17)


@pytest.mark.parametrize("make", [lambda model: DynamicCache(), static, lambda model: kvcompat.QuantizedCache(8, 4, 4)])
def test_to_keeps_the_record(make):
    model, ids = attached(), tokens(20)
    cache = filled(model, ids[:, :16], make(model))
    size = cache.nbytes
    assert (
        cache.to("cpu", torch.float16) is cache and cache.layers[0].keys.dtype == torch.float16 and cache.nbytes < size
    )
    got = generate(model, ids, cache.to(torch.float32))
    close(got.scores[0], uncached(model, ids)[:, -1], 0.2)
    assert cache.last_reuse.reused == 16
    for bad in ({"device": "abacus"}, {"dtype": torch.int8}):
        with pytest.raises(CacheError, match=next(iter(bad))):
            cache.to(**bad)
    assert isinstance(cache, transformers.Cache)
