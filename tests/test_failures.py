"""A call that fails, at any point, loses nothing and leaves nothing wrong. Copies and threads do not disturb."""

import contextlib
import copy
import gc
import itertools
import threading
import weakref

import pytest
import torch
from harness import (
    CACHES,
    Interrupt,
    attached,
    close,
    decoder,
    every_cache,
    filled,
    full,
    generate,
    generates_right,
    linear_hybrid,
    pair,
    same,
    since,
    static,
    step,
    tokens,
    uncached,
)
from torch.utils._python_dispatch import TorchDispatchMode

import kvcompat
from kvcompat import CacheError, DynamicCache

pytestmark = full
TEXT, OTHER = tokens(14), tokens(12, seed=9)


def fail(ids, scores):
    raise ValueError("a processor of the user's has failed")


@every_cache
@pytest.mark.parametrize(
    "options",
    [{"max_new_token": 3}, {"logits_processor": [fail]}, {"use_cache": False}],
    ids=lambda each: next(iter(each)),
)
@pytest.mark.parametrize("shared", [0, 11])
def test_a_generate_that_fails_before_its_first_token(make, options, shared):
    model = attached()
    cache = filled(model, TEXT, make(model))
    right = step(model, tokens(1), copy.deepcopy(cache))
    with pytest.raises(ValueError):
        generate(model, torch.cat([TEXT[:, :shared], OTHER], 1), cache, **options)
    close(step(model, tokens(1), cache), right, 1e-5)


def test_an_overflow_is_refused_only_when_it_happens():
    model = attached()
    cache = filled(model, TEXT, static(model, 16))
    before = cache.layers[0].keys.clone()
    with pytest.raises(CacheError, match="max_cache_len"):
        generate(model, OTHER, cache, new=30)
    assert torch.equal(cache.layers[0].keys, before)
    last = int(generate(decoder(), OTHER, new=3).sequences[0, -1])
    generates_right(model, OTHER, cache, decoder(), new=30, eos_token_id=last)


def test_a_config_that_switches_the_cache_off():
    generates_right(attached(use_cache=False), TEXT, DynamicCache(), decoder())


@pytest.mark.parametrize("name", ["dynamic", "static", "quantized", "rolling", "keep"])
def test_ctrl_c_at_any_point_of_generate(name):
    model, first = attached(), tokens(14, rows=2)
    second = torch.cat([first.flip(0), tokens(3, rows=2)], 1)
    cache = CACHES[name](model)
    generate(model, first, cache, new=1)
    rights = [generate(model, second, each, new=1).scores[0] for each in (copy.deepcopy(cache), CACHES[name](model))]
    for call in itertools.count(1, 7):
        trial = copy.deepcopy(cache)
        with contextlib.suppress(KeyboardInterrupt), Interrupt(call):
            generate(model, second, trial, new=2, num_beams=1 + (name == "dynamic"))
            break
        assert trial.get_seq_length() >= 14
        got = generate(model, second, trial, new=1).scores[0]
        assert min(float((got - right).abs().max()) for right in rights) < (0.1 if name == "quantized" else 1e-3)
    assert call > 200


@every_cache
def test_ctrl_c_while_rows_are_reordered(make):
    model = decoder()
    cache = filled(model, tokens(14, rows=2), make(model))
    ids = tokens(1).expand(2, -1)
    right = step(model, ids, copy.deepcopy(cache))
    for call in itertools.count(1):
        trial = copy.deepcopy(cache)
        with contextlib.suppress(KeyboardInterrupt), Interrupt(call):
            trial.reorder_cache([1, 0])
            break
        got = step(model, ids, trial)
        assert torch.allclose(got, right, atol=1e-4) or torch.allclose(got, right.flip(0), atol=1e-4)
    assert call > 4


@since("5.14")
def test_a_crop_that_one_layer_cannot_make_changes_none():
    model, ids = kvcompat.attach(linear_hybrid()), tokens(13)
    cache = filled(model, ids[:, :8], DynamicCache(config=model.config))
    cache.activate_past_recording()
    step(model, ids[:, 8:12], cache)
    with pytest.raises(CacheError, match="temporary"):
        cache.crop(-9)
    cache.crop(-2)
    close(step(model, ids[:, 10:], cache), uncached(model, ids)[:, 10:])


@pytest.mark.parametrize("make", [lambda model: kvcompat.RollingCache(8), CACHES["budget"]])
def test_a_cache_that_takes_no_drafts_says_so_before_the_first_step(make):
    model = attached()
    cache = filled(model, TEXT, make(model))
    with pytest.raises(CacheError, match="drafted"):
        generate(model, TEXT.repeat(1, 2), cache, prompt_lookup_num_tokens=3)
    assert cache.get_seq_length() == 14


@pytest.mark.parametrize("name", ["rolling", "sink", "keep"])
def test_a_cache_that_cannot_be_compiled_says_so_before_the_first_step(name):
    model = attached()
    cache = CACHES[name](model)
    model.forward = torch.compile(model.forward, backend="eager")
    with pytest.raises(CacheError, match="compiled"):
        generate(model, TEXT, cache)


def test_a_wrapped_update_still_notices_an_interrupted_pass():
    model, cache = decoder(), DynamicCache()
    inner, cache.update = cache.update, lambda *args, **kwargs: inner(*args, **kwargs)
    step(model, TEXT[:, :10], cache)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        step(model, TEXT[:, 10:], cache)
    with pytest.raises(CacheError, match="stopped before layer 1"):
        step(model, TEXT[:, 10:], cache)
    close(step(model, TEXT[:, 10:], cache), uncached(model, TEXT)[:, 10:])


@pytest.mark.parametrize("length", [5, 400])
@pytest.mark.parametrize("read_first", [False, True])
def test_a_write_in_place_reaches_one_copy(length, read_first):
    cache, (keys, values) = DynamicCache(), pair(length)
    cache.update(keys, values, 0)
    view = cache.layers[0].values if read_first else None
    twins = copy.copy(cache), copy.copy(cache)
    (view if read_first else cache.layers[0].values).zero_()
    twins[0].update(*pair(1), 0)[1].zero_()
    with twins[1].temporary():
        twins[1].layers[0].values.zero_()
    assert torch.equal(twins[1].layers[0].values, values) and not cache.layers[0].values.any()


@pytest.mark.parametrize("length", [4, 300])
def test_copies_in_two_threads(length):
    barrier, twins, results = threading.Barrier(2, timeout=60), [], []

    def work(index):
        new = torch.full((1, 2, 1, 4), float(index))
        for _ in range(150):
            if not index:
                cache = DynamicCache([pair(length)])
                twins[:] = copy.copy(cache), copy.copy(cache)
            barrier.wait()
            keys = twins[index].update(new, new, 0)[0]
            barrier.wait()
            results.append(torch.equal(keys[:, :, -1:], new))
            barrier.wait()

    threads = [threading.Thread(target=work, args=(index,)) for index in (0, 1)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == [True] * 300


def test_a_second_request_for_one_cache_waits():
    model, cache, results = attached(), DynamicCache(), []
    second = threading.Thread(target=lambda: results.append(generate(model, OTHER, cache)))

    def start_second(ids, scores):
        if ids.shape[1] == 15:
            second.start(), second.join(0.2)
            assert second.is_alive()
        return scores

    same(generate(model, TEXT, cache, logits_processor=[start_second]), generate(decoder(), TEXT))
    second.join()
    same(results[0], generate(decoder(), OTHER))


def test_a_loaded_cache_does_not_take_another_scorer_for_its_own(tmp_path):
    model = decoder()
    cache = filled(model, TEXT, kvcompat.CompressedCache(model, lambda layer: layer.values.norm(dim=2), keep=0.5))
    cache.save(tmp_path / "cache")
    loaded = kvcompat.load(tmp_path / "cache")
    with pytest.raises(CacheError, match="scorer of your own"):
        generate(model, OTHER, loaded)
    same(*(generate(model, torch.cat([TEXT, OTHER], 1), each) for each in (loaded, cache)))


@pytest.mark.parametrize("name", ["dynamic", "sink", "keep"])
def test_a_deleted_model_is_freed_without_the_collector(name):
    generate(model := attached(), TEXT, CACHES[name](model))  # what transformers sets up once may hold frames
    model = attached()
    cache = CACHES[name](model)
    generate(model, TEXT, cache)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert [each() for each in weights] == [None] * len(weights)
    finally:
        gc.enable()


def test_a_replica_for_data_parallel_runs_its_own_modules():
    replica = attached()._replicate_for_data_parallel()
    replica.lm_head = torch.nn.Linear(32, 7)
    assert step(replica, TEXT, DynamicCache()).shape == (1, 14, 7)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.nbytes = max(self.nbytes, result.untyped_storage().nbytes() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("family, changes", [("Llama", {}), ("Mistral", {"sliding_window": 100}), ("Falcon", {})])
@pytest.mark.parametrize("cached, rows", [(1, 1), (300, 3)])
def test_memory_is_linear_in_a_prompt_that_follows_a_prefix(family, changes, cached, rows):
    model, sizes = attached(family, max_position_embeddings=8192, **changes), []
    for length in (1200, 2400):
        cache = filled(model, tokens(cached + 1), DynamicCache(config=model.config))
        with LargestTensor() as largest:
            generate(model, torch.cat([tokens(cached).expand(rows, -1), tokens(length, rows, seed=5)], 1), cache, new=1)
        assert cache.last_reuse.reused == cached
        sizes.append(largest.nbytes)
    assert sizes[1] < 2.5 * sizes[0]


@pytest.mark.parametrize("length", [6, 12])
def test_an_overflow_without_attach_names_the_setting(length):
    model = decoder()
    with pytest.raises(CacheError, match="max_cache_len"):
        generate(model, tokens(length), static(model, 8))


def test_a_class_in_place_of_a_cache():
    with pytest.raises(CacheError, match="not its class"):
        generate(attached(), TEXT, DynamicCache)
