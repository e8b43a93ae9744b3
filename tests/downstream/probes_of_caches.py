"""For each shim of the caches, old code that needs it. A probe has its shim's name."""

import io

import pytest
import torch
import transformers
from relics import close, relic, shipped
from scenarios import tokens
from transformers import cache_utils

import kvcompat


def filled(length=6):
    model, cache = shipped(), cache_utils.DynamicCache()
    model(tokens(9)[:, :length], past_key_values=cache, use_cache=True)
    return model, cache


def continues(model, past, length=6):
    output = model(tokens(9)[:, length:], past_key_values=past, use_cache=True)
    close(output.logits, model(tokens(9), use_cache=False).logits[:, length:])
    return output.past_key_values


def subclasses(folder):
    class Listed(cache_utils.Cache):
        def __init__(self):
            super().__init__()
            self.key_cache, self.value_cache = [], []

        def update(self, key_states, value_states, layer_idx, cache_kwargs):
            assert len(cache_kwargs["cache_position"]) == key_states.shape[2]
            for held, new in ((self.key_cache, key_states), (self.value_cache, value_states)):
                held[layer_idx : layer_idx + 1] = [torch.cat([*held[layer_idx : layer_idx + 1], new], 2)]
            return self.key_cache[layer_idx], self.value_cache[layer_idx]

        def get_seq_length(self, layer_idx=0):
            return self.key_cache[layer_idx].shape[2] if layer_idx < len(self.key_cache) else 0

    model, cache = shipped(), Listed()
    model(tokens(9)[:, :6], past_key_values=cache, use_cache=True)
    continues(model, cache)
    cache.reorder_cache(torch.tensor([0, 0]))
    assert len(cache.key_cache[1]) == 2


def bare_base(folder):
    assert cache_utils.Cache().get_seq_length() == 0


def static_arguments(folder):
    model = shipped()
    cache = transformers.StaticCache(model.config, 1, 12, "cpu", torch.float32)
    model(tokens(9)[:, :6], past_key_values=cache)
    continues(model, cache)


def dropped_arguments(folder):
    model = shipped()
    for cache in (
        transformers.DynamicCache(2),
        transformers.DynamicCache(num_hidden_layers=2),
        transformers.StaticCache(config=model.config, batch_size=1, max_cache_len=12),
    ):
        model(tokens(9)[:, :6], past_key_values=cache)
        continues(model, cache)


def sink_cache(folder):
    assert isinstance(transformers.SinkCache(window_length=8, num_sink_tokens=2), kvcompat.SinkCache)


def hybrid_cache(folder):
    cache = transformers.HybridCache(config=shipped().config, max_batch_size=3, max_cache_len=12)
    assert (cache.max_batch_size, cache.max_cache_len) == (3, 12)


def removed_classes(folder):
    from transformers import OffloadedCache
    from transformers.cache_utils import MambaCache

    assert issubclass(OffloadedCache, cache_utils.Cache)
    with pytest.raises(kvcompat.CacheError, match="removed MambaCache"):
        MambaCache(None)


def tensor_lists(folder):
    model, source = filled(8)
    cache = cache_utils.DynamicCache()
    for keys, values in zip(source.key_cache, source.value_cache, strict=True):
        cache.key_cache.append(keys)
        cache.value_cache.append(values)
    for index in range(len(cache.key_cache)):
        cache.key_cache[index] = cache.key_cache[index][:, :, :6]
    cache.value_cache = [values[:, :, :6] for values in cache.value_cache]
    continues(model, cache)
    assert source.seen_tokens == source._seen_tokens == 8


def lengths(folder):
    _, cache = filled()
    assert (cache.get_usable_length(1), cache.get_max_length(), cache.get_max_cache_shape()) == (6, None, None)


def static_sizes(folder):
    cache = transformers.StaticCache(config=shipped().config, max_batch_size=3, max_cache_len=12)
    assert (cache.max_batch_size, cache.max_cache_len) == (3, 12)


def batch_splits(folder):
    model, cache = filled()
    other = model(tokens(6, seed=2), use_cache=True).past_key_values
    joined = cache_utils.DynamicCache.from_batch_splits([other, other, cache])
    first, last = joined.batch_split(3, 2)
    close(first.value_cache[1], other.value_cache[1].repeat(2, 1, 1, 1))
    continues(model, last)


def tuple_form(folder):
    model, cache = filled()
    assert [(k.shape[2], v.shape[2]) for k, v in cache] == [(6, 6)] * 2
    assert cache[1][0] is cache.to_legacy_cache()[1][0]
    continues(model, cache_utils.DynamicCache.from_legacy_cache(cache.to_legacy_cache()))


def crop_to_length(folder):
    model, cache = filled(8)
    cache.crop(max_length=7)
    cache.crop(6)
    continues(model, cache)


def pickles(folder):
    model, cache = filled()
    old = object.__new__(cache_utils.DynamicCache)
    vars(old).update(_seen_tokens=6, key_cache=list(cache.key_cache), value_cache=list(cache.value_cache))
    for saved in (old, cache):
        torch.save(saved, file := io.BytesIO())
        with torch.serialization.safe_globals([cache_utils.DynamicCache]):
            continues(model, torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def tuples_for_new_models(folder):
    model, cache = filled()
    past = continues(model, [[keys, values] for keys, values in cache])
    assert isinstance(past, tuple)
    assert past[0][0].shape[2] == 9


def objects_for_old_models(folder):
    model, cache = relic(), kvcompat.DynamicCache()
    model(tokens(9)[:, :6], past_key_values=cache)
    assert continues(model, cache) is cache
    assert cache.get_seq_length() == 9


def whole_caches(folder):
    model = relic("ObjectModel", sliding_window=4, num_hidden_layers=2)
    for cls in (cache_utils.DynamicCache, kvcompat.DynamicCache):
        cache = cls(config=model.config)
        model(tokens(9)[:, :6], past_key_values=cache)
        continues(model, cache)
