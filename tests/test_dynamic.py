"""The growing caches in place of transformers' own."""

import copy

import pytest
import torch
import transformers
from harness import (
    PAD,
    before,
    close,
    decoder,
    filled,
    full,
    generate,
    generates_right,
    pair,
    since,
    step,
    tokens,
    uncached,
    whisper,
)

import kvcompat
from kvcompat import CacheError, DynamicCache
from kvcompat.adapters.release import within

EVERY_NAME = """
activate_past_recording append_new_layers batch_repeat_interleave batch_select_indices batch_size batch_split crop
early_initialization from_batch_splits from_legacy_cache get_compression_tail get_conv_state get_mask_sizes
get_max_cache_shape get_max_length get_query_offset get_recurrent_state get_recurrent_states_to_keep get_seq_length
get_usable_length has_previous_state increase_count is_compileable is_croppable is_dummy is_initialized is_linear
is_recording_past is_sliding key_cache layer_class_to_replicate layers max_batch_size max_cache_len offload offloading
prefetch reorder_cache reset seen_tokens _seen_tokens to_legacy_cache update update_compressed_states
update_conv_state update_indexer update_recurrent_state value_cache
"""


@pytest.mark.parametrize("name", ["Cache", "DynamicCache", "EncoderDecoderCache"])
def test_it_has_every_name_that_any_release_had(name):
    kind = getattr(kvcompat, name)
    cache = kind(DynamicCache(), DynamicCache()) if name == "EncoderDecoderCache" else kind()
    stock = getattr(transformers.cache_utils, name, transformers.Cache)
    assert isinstance(cache, stock)
    names = {*EVERY_NAME.split(), *(each for each in vars(stock) if not each.startswith("_"))}
    assert [each for each in names if not hasattr(cache, each)] == []
    assert not cache


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 2}],
    ids=["greedy", "beams", "sampling"],
)
def test_padded_generation(options):
    ids, cache = tokens(9, rows=2), DynamicCache()
    ids[1, :3] = PAD
    generates_right(decoder(), ids, cache, **options)
    assert cache.get_seq_length() == 13


def test_beams_from_a_one_row_prefix():
    model, ids = decoder(), tokens(9)
    generates_right(model, ids, filled(model, ids[:, :6], DynamicCache()), num_beams=3)


@since("4.44")
@pytest.mark.parametrize("family, changes", [("Llama", {}), ("Mistral", {"sliding_window": 4})])
@pytest.mark.parametrize("draft", ["lookup", "assistant"])
def test_drafts_are_rolled_back(family, changes, draft):
    model, ids = decoder(family, **changes), tokens(4).repeat(1, 3)
    options = (
        {"prompt_lookup_num_tokens": 3} if draft == "lookup" else {"assistant_model": decoder(num_hidden_layers=1)}
    )
    cache = DynamicCache(config=model.config)
    got = generate(model, ids, cache, new=8, **options).sequences
    assert got.tolist() == generate(model, ids, new=8, use_cache=False).sequences.tolist()
    assert cache.get_seq_length() == 19


def test_inputs_embeds():
    model, ids = decoder(), tokens(9)
    embeds, cache = model.get_input_embeddings()(ids), DynamicCache()
    step(model, None, cache, inputs_embeds=embeds[:, :6])
    close(step(model, None, cache, inputs_embeds=embeds[:, 6:]), uncached(model, ids)[:, 6:])


def test_autocast(target):
    if target.dtype == torch.float32:
        pytest.skip("autocast is for the two short types")
    with torch.autocast(target.device, target.dtype):
        assert kvcompat.verify(decoder(initializer_range=0.15).to(target.device), DynamicCache)


@pytest.mark.parametrize("trained", ["", "layers.0.self_attn.q_proj"], ids=["all", "queries-only"])
def test_gradients_flow_through_cached_steps(trained):
    model, ids, cache = decoder(), tokens(9), DynamicCache()
    weights = [
        weight for name, weight in model.named_parameters() if weight.requires_grad_(trained in name).requires_grad
    ]
    with torch.enable_grad():
        logits = torch.cat([step(model, chunk, cache) for chunk in ids.split([5, 1, 3], 1)], 1)
        cache.truncate(2)
        step(model, tokens(4, seed=7), cache)
        got = torch.autograd.grad(logits.square().mean(), weights)
        right = torch.autograd.grad(uncached(model, ids).square().mean(), weights)
    for each, reference in zip(got, right, strict=True):
        close(each, reference)


def test_both_surfaces_show_the_same_tensors():
    cache = filled(decoder(), tokens(6), DynamicCache())
    assert isinstance(cache.key_cache, list)
    assert torch.stack(cache.key_cache).shape == torch.stack(cache.value_cache).shape == (2, 1, 2, 6, 8)
    for index, (keys, values) in enumerate(cache):
        assert torch.equal(keys, cache.layers[index].keys) and torch.equal(keys, cache.key_cache[index])
        assert torch.equal(values, cache.layers[index].values) and torch.equal(values, cache[index][1])
    assert (cache.seen_tokens, cache.get_usable_length(1), cache.get_max_length(), len(cache)) == (6, 6, None, 2)


def by_lists(source):
    cache = DynamicCache()
    cache.key_cache, cache.value_cache = (
        [keys[:, :, :6] for keys in source.key_cache],
        [each[1][:, :, :6] for each in source],
    )
    return cache


def by_items(source):
    for index in range(len(source)):
        source.key_cache[index] = source.key_cache[index][:, :, :6]
        source.value_cache[index] = source.value_cache[index][:, :, :6]
    return source


def by_layers(source):
    for layer in source.layers:
        layer.keys, layer.values = layer.keys[:, :, :6], layer.values[:, :, :6]
    return source


def by_tuples(source):
    source.crop(6)
    return DynamicCache.from_legacy_cache(source.to_legacy_cache())


def by_splits(source):
    source.crop(-2)
    return DynamicCache.from_batch_splits(source.batch_split(2, 1))


def by_constructor(source):
    source.truncate(6)
    return DynamicCache(source)


@pytest.mark.parametrize("rebuild", [by_lists, by_items, by_layers, by_tuples, by_splits, by_constructor])
def test_what_is_written_becomes_the_context(rebuild):
    model, ids = decoder(), tokens(9, rows=2)
    cache = rebuild(filled(model, ids[:, :8], DynamicCache()))
    close(step(model, ids[:, 6:], cache), uncached(model, ids)[:, 6:])


def test_writes_to_a_tensor_that_was_read_reach_the_cache():
    cache = DynamicCache()
    cache.update(*pair(300), 0)
    cache.batch_repeat_interleave(3)
    cache.key_cache[0][1] = 0
    assert [bool(row.any()) for row in cache.update(*pair(1, rows=3), 0)[0][:, :, :300]] == [True, False, True]


def test_crop_of_zero_follows_the_release():
    cache = filled(decoder(), tokens(6), DynamicCache())
    cache.crop(0)
    assert cache.get_seq_length() == (6 if within("5.14") else 0)


def test_appending_copies_rarely_and_wastes_little():
    cache, moves, address = DynamicCache(), 0, None
    for length in range(1, 3001):
        keys = cache.update(*pair(1), 0)[0]
        moves, address = moves + (keys.data_ptr() != address), keys.data_ptr()
        assert length < 300 or cache.nbytes < 1.25 * length * 64
    assert moves < 40
    cache.truncate(1000)
    assert cache.nbytes < 1.25 * 1000 * 64


def test_rollback_copies_only_while_someone_holds_the_tensor():
    cache = DynamicCache()
    held = cache.update(*pair(8), 0)[0]
    before, address = held.clone(), held.data_ptr()
    cache.truncate(4)
    moved = cache.update(*pair(4), 0)[0].data_ptr()
    assert moved != address and torch.equal(held, before)
    cache.truncate(4)
    assert cache.update(*pair(4), 0)[0].data_ptr() == moved


def test_questions_do_not_copy_the_context():
    cache = DynamicCache()
    address = cache.update(*pair(400), 0)[0].data_ptr()
    for _ in range(3):
        with cache.temporary():
            assert cache.update(*pair(9), 0)[0].data_ptr() == address


@since("4.56")
def test_sliding_layers_hold_their_window_and_refuse_to_go_further_back():
    model, ids = decoder("Mistral", sliding_window=4), tokens(501)
    cache = filled(model, ids[:, :490], DynamicCache(config=model.config))
    for index in range(490, 500):
        step(model, ids[:, index : index + 1], cache)
    assert cache.nbytes < 150 * 256 and cache.layers[0].keys.shape[2] == 3
    with pytest.raises(CacheError, match="sliding"):
        cache.truncate(100)
    cache.truncate(470)
    close(step(model, ids[:, 470:], cache), uncached(model, ids)[:, 470:])


BAD_CALLS = {
    "three axes": lambda cache: cache.update(torch.ones(2, 3, 4), torch.ones(2, 3, 4), 0),
    "no tensor": lambda cache: cache.update(None, None, 0),
    "unequal pair": lambda cache: cache.update(pair(2, rows=2)[0], pair(3, rows=2)[0], 0),
    "heads": lambda cache: cache.update(*pair(1, rows=2, heads=3), 0),
    "width": lambda cache: cache.update(*pair(1, rows=2, width=5), 0),
    "rows": lambda cache: cache.update(*pair(1, rows=3), 0),
    "rows in a new layer": lambda cache: cache.update(*pair(1, rows=3), 1),
    "negative layer": lambda cache: cache.update(*pair(1, rows=2), -1),
    "huge layer": lambda cache: cache.update(*pair(1, rows=2), 10**9),
    "fractional layer": lambda cache: cache.update(*pair(1, rows=2), 0.5),
    "missing layer": lambda cache: cache[5],
    "row index": lambda cache: cache.reorder_cache(torch.tensor([0, 2])),
    "repeats": lambda cache: cache.batch_repeat_interleave(0),
    "negative length": lambda cache: cache.truncate(-1),
    "fractional crop": lambda cache: cache.crop(1.5),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_is_refused_and_changes_nothing(call):
    cache, (keys, values) = DynamicCache(), pair(5, rows=2)
    cache.update(keys, values, 0)
    with pytest.raises(CacheError):
        call(cache)
    assert len(cache) == 1 and torch.equal(cache[0][0], keys) and torch.equal(cache[0][1], values)


def test_a_layer_that_the_config_lacks_is_refused():
    with pytest.raises(CacheError, match="config has 2 layers"):
        DynamicCache(config=decoder().config).update(*pair(1), 2)


@before("4.52")
def test_a_model_that_takes_tuples_is_told_how_to_convert():
    model, ids = decoder("GPT2"), tokens(9)
    with pytest.raises(CacheError, match="to_legacy_cache"):
        step(model, ids, DynamicCache())
    output = model(ids[:, :6], past_key_values=DynamicCache().to_legacy_cache() or None)
    cache = DynamicCache.from_legacy_cache(output.past_key_values)
    close(
        step(model, ids[:, 6:], cache.to_legacy_cache(), attention_mask=torch.ones_like(ids)),
        uncached(model, ids)[:, 6:],
    )


class Lists(DynamicCache):
    def update(self, key_states, value_states, layer_idx, cache_kwargs=None):
        self.positions = cache_kwargs["cache_position"].tolist()
        if layer_idx == 0:
            self._seen_tokens += key_states.shape[-2]
        if len(self.key_cache) <= layer_idx:
            self.key_cache.append(key_states)
            self.value_cache.append(value_states)
        else:
            self.key_cache[layer_idx] = torch.cat([self.key_cache[layer_idx], key_states], 2)
            self.value_cache[layer_idx] = torch.cat([self.value_cache[layer_idx], value_states], 2)
        return self.key_cache[layer_idx], self.value_cache[layer_idx]


class WithoutSuper(kvcompat.Cache):
    def __init__(self):
        self.key_cache, self.value_cache, self._seen_tokens = [], [], 0

    update = Lists.update


class Delegating(DynamicCache):
    def update(self, key_states, value_states, layer_idx, cache_kwargs):
        self.positions = cache_kwargs["cache_position"].tolist()
        return super().update(key_states, value_states, layer_idx, cache_kwargs)


class OwnStorage(kvcompat.Cache):
    def __init__(self):
        super().__init__()
        self.held, self._seen_tokens = {}, 0

    def update(self, keys, values, layer_idx, cache_kwargs=None):
        self.positions = cache_kwargs["cache_position"].tolist()
        new = torch.stack([keys, values])
        self.held[layer_idx] = torch.cat([self.held[layer_idx], new], 3) if layer_idx in self.held else new
        self._seen_tokens = self.get_seq_length()
        return self.held[layer_idx].unbind()

    def get_seq_length(self, layer_idx=0):
        return self.held[layer_idx].shape[3] if layer_idx in self.held else 0


@pytest.mark.parametrize("kind", [Lists, WithoutSuper, Delegating, OwnStorage])
@pytest.mark.parametrize("attach", [False, pytest.param(True, marks=full)])
def test_subclasses_written_for_the_list_api(kind, attach):
    model, ids, cache = kvcompat.attach(decoder()) if attach else decoder(), tokens(9, rows=2), kind()
    ids[1, :3] = PAD
    generates_right(model, ids, cache)
    assert (cache.positions, cache.seen_tokens) == ([12], 13)


def test_repeat_cache_answers_questions_through_generate():
    model, context = decoder(), tokens(6)
    cache = filled(model, context, kvcompat.DynamicCacheWithRepeat())
    for seed in (2, 3):
        with cache.temporary():
            generates_right(model, torch.cat([context, tokens(3, seed=seed)], 1), cache, num_beams=seed)
        assert cache.key_cache[0].shape == (1, 2, 6, 8)


@pytest.mark.parametrize("rows", [1, 3])
def test_repeat_cache_keyword_protocol(rows):
    cache, context, question = kvcompat.DynamicCacheWithRepeat(), pair(5), pair(3, rows)
    options = {"update_global_past_kv": False, "query_states": torch.ones(rows, 6, 3, 4)}
    for layer in (0, 1):
        cache.update(*context, layer, {})
    for layer in (0, 1):
        keys, _ = cache.update(*question, layer, options)
    assert torch.equal(keys, torch.cat([context[0].expand(rows, -1, -1, -1), question[0]], 2).repeat_interleave(3, 1))
    assert cache.get_seq_length() == 8
    assert torch.equal(cache.key_cache[1], context[0]) and torch.equal(cache.temp_value_cache[1], question[1])
    with pytest.raises(CacheError, match="clear_temp_kv_cache"):
        cache.update(*question, 0)
    cache.clear_temp_kv_cache()
    assert (cache.get_seq_length(), cache.temp_key_cache) == (5, [])
    assert torch.equal(cache.key_cache[1], context[0])


@since("4.44")
def test_encoder_decoder_surface_and_reset():
    model, ids, (first, second) = whisper(), tokens(5), torch.randn(2, 1, 8, 20)
    cache = kvcompat.EncoderDecoderCache(DynamicCache(), DynamicCache())
    step(model, first, cache, decoder_input_ids=ids[:, :4])
    assert [tensor.shape[2] for tensor in cache[1]] == [4, 4, 10, 10]
    right = uncached(model, first, decoder_input_ids=ids)[:, 3:]
    for twin in (copy.deepcopy(cache), type(cache).from_legacy_cache(cache.to_legacy_cache())):
        twin.crop(-1)
        close(step(model, first.expand(2, -1, -1), twin, decoder_input_ids=ids[:, 3:].expand(2, -1))[1:], right)
    cache.reset()
    close(step(model, second, cache, decoder_input_ids=ids), uncached(model, second, decoder_input_ids=ids))
    with pytest.raises(CacheError, match="two different"):
        kvcompat.EncoderDecoderCache(cache.self_attention_cache, cache.self_attention_cache)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reordering_beams_moves_only_their_tails_unless_someone_holds_or_changed_them(mode):
    cache, right = DynamicCache(), torch.zeros(4, 2, 0, 4)

    def advance(picks):
        nonlocal right
        new = torch.randn(4, 2, 3, 4)
        cache.update(new, new, 0)
        address = cache.key_cache[0].data_ptr()
        cache.reorder_cache(torch.tensor(picks))
        right = torch.cat([right, new], 2)[picks]
        assert torch.equal(cache.key_cache[0], right)
        return cache.key_cache[0].data_ptr() == address

    with mode():
        assert [advance(picks) for picks in ([0, 0, 2, 2], [1, 0, 3, 3], [1, 1, 3, 2])] == [False, True, True]
        held, before = cache.key_cache[0], right
        assert not advance([1, 0, 3, 2]) and torch.equal(held, before)
        assert advance([1, 0, 3, 2])
        cache.key_cache[0][1, :, 0] = right[1, :, 0] = 7
        assert not advance([1, 0, 3, 2]) and not advance([2, 0, 3, 1])


@full
def test_the_parts_of_an_encoder_decoder_cache_can_be_assigned():
    class Assembled(kvcompat.EncoderDecoderCache):
        def __init__(self):
            self.self_attention_cache, self.cross_attention_cache = DynamicCache(), DynamicCache()

    model, cache, ids = whisper(), Assembled(), tokens(4)
    for features in torch.randn(2, 1, 8, 20):
        close(step(model, features, cache, decoder_input_ids=ids), uncached(model, features, decoder_input_ids=ids))
        cache.self_attention_cache, cache.cross_attention_cache = DynamicCache(), DynamicCache()
