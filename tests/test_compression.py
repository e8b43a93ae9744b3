"""Eviction equals an uncached forward pass with the evicted positions hidden, and frees their memory."""

import copy

import pytest
import torch
import transformers
from harness import (
    close,
    count_tokens,
    decoder,
    filled,
    full,
    generate,
    left_padded,
    same,
    since,
    step,
    t5,
    tokens,
    uncached,
    whisper,
)

import kvcompat
from kvcompat import CacheError, CompressedCache
from kvcompat.compression.matching import RIDGE
from kvcompat.compression.methods import METHODS

pytestmark = full
each_method = pytest.mark.parametrize("method", METHODS)


def held(cache):
    """The tokens that a head holds, on average, in the fullest row."""
    return float((sum((cache.kept_positions(layer) >= 0).sum((1, 2)) for layer in (0, 1)) / 4).max())


def hiding_evicted(length, context, cache):
    """A model for a text of `length` tokens. Written apart from the oracle of `verify`, so each checks the other."""
    model = decoder(attn_implementation="eager")
    for index, layer in enumerate(model.model.layers):
        mask = torch.full((1, 4, length, length), -1e9).triu(1)
        for head in range(4):
            gone = sorted(set(range(context)) - set(cache.kept_positions(index)[0, head // 2].tolist()))
            mask[0, head, context:, gone] = -1e9
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs, mask=mask: (
                args,
                kwargs | {"attention_mask": mask[:, :, -kwargs["hidden_states"].shape[1] :]},
            ),
            with_kwargs=True,
        )
    return model


def stored(cache, layer):
    """A layer's keys and values, each in its column, with zeros for the evicted ones."""
    return cache.layers[layer].store.read(0)


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if not method.refits])
def test_later_tokens_see_exactly_what_was_kept(method):
    model, ids = decoder(), tokens(604)
    cache = filled(model, ids[:, :600], CompressedCache(model, method, keep=0.25))
    assert held(cache) == 150 and cache.get_seq_length() == 600
    assert cache.nbytes < 0.27 * 600 * 256
    right = uncached(hiding_evicted(604, 600, cache), ids)[:, 600:]
    close(torch.cat([step(model, ids[:, 600:603], cache), step(model, ids[:, 603:], cache)], 1), right)


@each_method
@pytest.mark.parametrize("amount", [{"keep": 0.5}, {"budget": 40}, {"budget": 40, "bits": 8}, {"ratio": 4}], ids=str)
def test_a_padded_row_equals_that_row_alone(method, amount):
    model, rows = decoder(), (tokens(90), tokens(36, seed=2))

    def scores(ids):
        return torch.stack(generate(model, ids, CompressedCache(model, method, **amount), new=9).scores)

    # A difference in the last bit of a key can round it to the next of 256 levels.
    close(
        scores(left_padded(*rows)),
        torch.cat([scores(row) for row in rows], 1),
        0.05 if amount.keys() & {"bits", "ratio"} else 1e-3,
    )


@each_method
@pytest.mark.parametrize("bits", [None, 4])
def test_a_budget_holds_over_turns(method, bits):
    model, ids = decoder(), tokens(30)
    cache, peaks = CompressedCache(model, method, budget=24, bits=bits), []
    for turn in range(2):
        watch = [lambda _, scores: peaks.append(held(cache)) or scores]
        ids = generate(
            model, torch.cat([ids, tokens(9, seed=turn)], 1), cache, new=10, logits_processor=watch
        ).sequences
    assert min(peaks) >= 21 and max(peaks) == 24
    assert cache.get_seq_length() == 67


@pytest.mark.parametrize("amount", [{"keep": 0.25}, {"ratio": 27}, {"keep": 0.5, "bits": (3, 8)}], ids=str)
def test_later_tokens_see_exactly_what_was_refitted(amount):
    model, ids = decoder(), tokens(304)
    cache, stock = (
        filled(model, ids[:, :300], CompressedCache(model, "matching", **amount)),
        transformers.DynamicCache(),
    )
    for layer in (0, 1):
        stock.update(*stored(cache, layer), layer)
    right = step(hiding_evicted(304, 300, cache), ids[:, 300:], stock)
    close(torch.cat([step(model, ids[:, 300:303], cache), step(model, ids[:, 303:], cache)], 1), right)


def test_values_are_refitted_to_the_models_own_repetition():
    model, ids = decoder(attn_implementation="eager"), tokens(50)
    attentions = model(ids.repeat(1, 2), output_attentions=True, use_cache=False).attentions
    whole = filled(model, ids, kvcompat.DynamicCache())
    cache = filled(model, ids, CompressedCache(model, "matching", keep=0.3))
    for layer, head in ((0, 0), (0, 1), (1, 0), (1, 1)):
        kept = (positions := cache.kept_positions(layer)[0, head])[positions >= 0]
        weights = attentions[layer][0, 2 * head : 2 * head + 2, 50:, :50].flatten(0, 1).double()
        keys, values = (each[0, head] for each in whole[layer])
        design, targets = (each / each.sum(1, keepdim=True) for each in (weights[:, kept], weights))
        errors = targets @ values.double() - design @ values[kept].double()
        change = torch.linalg.solve(design.T @ design + RIDGE * torch.eye(len(kept)), design.T @ errors)
        assert change.abs().max() > 0.5
        close(stored(cache, layer)[0][0, head, kept], keys[kept], 0)
        close(stored(cache, layer)[1][0, head, kept], values[kept] + change, 0.01)


@pytest.mark.parametrize("amount", [{"keep": 1.0}, {"budget": 200}], ids=str)
def test_nothing_is_refitted_if_nothing_is_evicted(amount):
    model, ids = decoder(), left_padded(tokens(150), tokens(20, seed=2))
    same(generate(model, ids, CompressedCache(model, "matching", **amount)), generate(model, ids, use_cache=False))


@since("4.53")
def test_tokens_behind_a_sliding_window_are_not_fitted_to():
    model, ids = decoder("Mistral", sliding_window=12), tokens(60)
    same(generate(model, ids, CompressedCache(model, "matching", 0.5)), generate(model, ids, use_cache=False))


@since("5.24")
def test_values_that_several_layers_read_are_not_refitted():
    sizes = {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "laurel_rank": 4, "head_dim": 8}
    layers = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 3}
    model, ids = decoder("Gemma3nText", activation_sparsity_pattern=[0.0] * 3, **sizes, **layers), tokens(60)
    whole = filled(model, ids, kvcompat.DynamicCache())
    cache, unchanged = filled(model, ids, CompressedCache(model, keep=0.5)), []
    for layer in (0, 1):
        kept = (positions := cache.kept_positions(layer)[0, 0])[positions >= 0]
        unchanged.append(torch.allclose(stored(cache, layer)[1][0, 0, kept], whole[layer][1][0, 0, kept], atol=1e-4))
    assert unchanged == [False, True]


def test_a_later_turn_leaves_refitted_values_as_they_are():
    model = decoder()
    cache = filled(model, tokens(60), CompressedCache(model, "matching", budget=24, bits=4))
    before = stored(cache, 1)
    step(model, tokens(10, seed=2), cache)
    for head, positions in enumerate(cache.kept_positions(1)[0]):
        old = positions[(positions >= 0) & (positions < 60)]
        assert len(old) and all(
            torch.equal(a[0, head, old], b[0, head, old]) for a, b in zip(before, stored(cache, 1), strict=True)
        )


@pytest.mark.parametrize("amount", [{"ratio": 8}, {"budget": 24, "bits": (4, 3)}], ids=str)
def test_a_refitted_cache_is_saved_and_serves_beams(amount, tmp_path):
    model, ids = decoder(), tokens(90)
    cache = filled(model, ids[:, :80], CompressedCache(model, "matching", **amount))
    cache.save(tmp_path / "cache.safetensors")
    loaded = kvcompat.load(tmp_path / "cache.safetensors")
    assert (loaded.method, loaded.ratio, loaded.bits) == ("matching", cache.ratio, cache.bits)
    same(*(generate(model, ids, each, num_beams=2) for each in (loaded, cache)))
    assert loaded.last_reuse.reused == 80


def test_h2o_accumulates_over_evictions():
    model, ids = decoder(num_hidden_layers=1, attn_implementation="eager"), tokens(40)
    cache, total = CompressedCache(model, "h2o", budget=16), torch.zeros(2, 40)
    for chunk in ids.split([20, 1, 1, 1, 17], 1):
        fresh = torch.arange(chunk.shape[1]).expand(2, -1) + cache.get_seq_length()
        slots = torch.cat([cache.kept_positions(0)[0], fresh], 1) if cache else fresh
        weights = model(chunk, past_key_values=cache, output_attentions=True).attentions[0][0]
        total.scatter_add_(1, slots, weights.sum(1).unflatten(0, (2, 2)).mean(1))
    close(cache.layers[0].store.spans[0].scores.view(2, -1), total.gather(1, cache.kept_positions(0)[0]))


def test_kvzip_scores_by_the_models_own_repetition():
    model, ids = decoder(attn_implementation="eager"), tokens(50)
    attentions = model(ids.repeat(1, 2), output_attentions=True).attentions
    cache = filled(model, ids, CompressedCache(model, "kvzip", budget=20))
    for layer, weights in zip(cache.layers, attentions, strict=True):
        peaks, body = weights[0, :, 50:, :50].unflatten(0, (2, 2)).amax((1, 2)), layer.store.spans[0]
        heads = torch.arange(2).repeat_interleave(torch.tensor(body.lengths))
        close(body.scores, peaks[heads, body.columns.long()] / peaks.mean(1)[heads].sqrt())


@pytest.mark.parametrize("method", ["snapkv", "h2o", "kvzip", "matching"])
def test_a_prompt_in_chunks_or_as_embeddings_is_compressed_once(method):
    model, ids = decoder(), tokens(100)
    whole, chunked = filled(model, ids, CompressedCache(model, method, 0.5)), CompressedCache(model, method, 0.5)
    with chunked.prompt():
        step(model, ids[:, :50], chunked)
        step(model, None, chunked, inputs_embeds=model.get_input_embeddings()(ids[:, 50:90]))
        step(model, ids[:, 90:], chunked)
    assert torch.equal(chunked.kept_positions(1), whole.kept_positions(1))


@since("4.52")
def test_generate_in_chunks():
    model, ids = decoder(), tokens(100)
    got, right = (
        generate(model, ids, CompressedCache(model, "snapkv", 0.5), **options)
        for options in ({"prefill_chunk_size": 33}, {})
    )
    same(got, right)


def test_drafts_after_a_compressed_prompt():
    model, ids = decoder(), tokens(10).repeat(1, 5)
    got, right = (
        generate(model, ids, CompressedCache(model, "knorm", 0.5), **options)
        for options in ({"prompt_lookup_num_tokens": 3}, {})
    )
    assert got.sequences.tolist() == right.sequences.tolist()


@pytest.mark.parametrize("bits", [None, 4])
def test_many_questions_share_a_compressed_context(bits):
    model, context = decoder(), tokens(800)
    cache, questions = (
        filled(model, context, CompressedCache(model, keep=0.5, bits=bits)),
        (tokens(5, seed=2), tokens(2, seed=3)),
    )
    size, fed = cache.nbytes, count_tokens(model)
    alone = [generate(model, torch.cat([context, each], 1), copy.copy(cache)).scores for each in questions]
    for ids in (
        torch.cat([context.expand(2, -1), left_padded(*questions)], 1),
        left_padded(*(torch.cat([context, each], 1) for each in questions)),
    ):
        with cache.temporary():
            together = generate(model, ids, cache)
            assert cache.nbytes < size + 2 * 40 * 256
        close(torch.stack(together.scores), torch.cat([torch.stack(each) for each in alone], 1))
    assert max(fed) == 10 and cache.nbytes == size


@pytest.mark.parametrize("amount", [{"ratio": 8}, {"keep": 0.5}, {"budget": 60}], ids=str)
def test_later_questions_cost_only_their_own_tokens(amount):
    model, document = decoder(), tokens(200)
    cache = CompressedCache(model, **amount)
    generate(model, torch.cat([document, tokens(8, seed=2)], 1), cache, new=1)
    fed = count_tokens(model)
    for seed in (4, 5):
        ids, columns = torch.cat([document, tokens(8, seed=seed)], 1), cache.kept_positions(0)
        fed.clear()
        generate(model, ids, cache, new=1)
        assert cache.last_reuse[:2] == (200, 8)
        assert fed == ([8, 8] if "budget" in amount else [8])  # under a budget, new tokens are repeated too
        for before, after in zip(columns[0].tolist(), cache.kept_positions(0)[0].tolist(), strict=True):
            assert {each for each in after if 0 <= each < 200} <= set(before)


def test_a_later_question_does_not_see_the_first():
    model, document = decoder(), tokens(200)
    cache, ids = CompressedCache(model, "kvzip", 0.5), torch.cat([document, tokens(8, seed=3)], 1)
    generate(model, torch.cat([document, tokens(8, seed=2)], 1), cache)
    got = generate(model, ids, cache, new=1).scores[0]
    close(got, uncached(hiding_evicted(208, 200, cache), ids)[:, -1])


def test_another_prompt_starts_again():
    model = decoder()
    cache = filled(model, tokens(60), CompressedCache(model, keep=0.5))
    ids = torch.cat([tokens(60)[:, :30], tokens(20, seed=4)], 1)
    same(generate(model, ids, cache), generate(model, ids, CompressedCache(model, keep=0.5)))


def test_a_rollback_into_the_compressed_part_is_refused():
    model, ids = decoder(), tokens(64)
    cache = filled(model, ids[:, :60], CompressedCache(model, keep=0.5))
    first = step(model, ids[:, 60:], cache)
    with pytest.raises(CacheError, match="compressed together"):
        cache.crop(-5)
    cache.crop(-4)
    close(step(model, ids[:, 60:], cache), first, 0)


def test_a_scorer_of_ones_own():
    model = decoder()
    cache = filled(model, tokens(20), CompressedCache(model, lambda layer: layer.positions % 2, keep=0.5))
    assert cache.kept_positions(0).tolist() == [[list(range(1, 20, 2))] * 2]
    cache = CompressedCache(model, lambda layer: layer.keys, keep=0.5)
    with pytest.raises(CacheError, match="kv_heads, slots"):
        step(model, tokens(20), cache)
    assert not cache


def test_a_prompt_shorter_than_the_window_is_kept_whole():
    model = decoder()
    assert held(filled(model, tokens(30), CompressedCache(model, "snapkv", keep=0.1))) == 30


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"keep": 0}, "keep"),
        ({"keep": 1.5}, "keep"),
        ({"keep": float("nan")}, "keep"),
        ({}, "either"),
        ({"keep": 0.5, "budget": 8}, "only one"),
        ({"ratio": 20, "budget": 8}, "only one"),
        ({"ratio": 0.05}, "1 or more"),
        ({"ratio": float("inf")}, "1 or more"),
        ({"ratio": "20"}, "1 or more"),
        ({"ratio": 20, "bits": (4, 5)}, "bits"),
        ({"budget": 0}, "budget"),
        ({"keep": 0.5, "method": "magic"}, "unknown method"),
        ({"keep": 0.5, "bits": 5}, "bits"),
        ({"keep": 0.5, "allocation": "magic"}, "allocation"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises(CacheError, match=cause):
        CompressedCache(decoder(), **options)


def test_unsupported_models():
    model = decoder("Bloom")
    with pytest.raises(CacheError, match="attention interface"):
        CompressedCache(model, keep=0.5)
    assert "forward" not in vars(model)
    cache = CompressedCache(decoder(), keep=0.5)
    with pytest.raises(CacheError, match="attach"):
        step(decoder(), tokens(4), cache)
    assert not cache and isinstance(cache, kvcompat.Cache)


def latent():
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
    return decoder("DeepseekV3", num_key_value_heads=4, first_k_dense_replace=2, **sizes)


@since("5.24")
@pytest.mark.parametrize("build", [latent, lambda: decoder("DiffLlama")], ids=["latent", "differential"])
@pytest.mark.parametrize("amount", [{"keep": 0.4}, {"budget": 8}], ids=str)
@pytest.mark.parametrize("method", ["matching", "kvzip", "keydiff"])
def test_a_model_that_reworks_its_keys_keeps_the_same_tokens_in_every_head(build, method, amount):
    model = build()
    report = kvcompat.verify(model, lambda: CompressedCache(model, method, **amount))
    assert report, str(report)
    cache = filled(model, tokens(100), CompressedCache(model, method, **amount))
    kept = cache.kept_positions(0)
    assert kept.shape[2] < 80 and (kept == kept[:, :1]).all()
    with pytest.raises(CacheError, match="kvzip, keydiff"):
        step(model, tokens(100), CompressedCache(model, "snapkv", **amount))


@since("5.24")
@pytest.mark.parametrize("build", [whisper, t5])
@pytest.mark.parametrize("method", ["matching", "kvzip", "h2o"])
def test_the_decoder_of_an_encoder_decoder(build, method):
    model = build()
    report = kvcompat.verify(model, lambda: CompressedCache(model, method, budget=8))
    assert report and [check.status for check in report.checks[:3]] == ["pass"] * 3, str(report)
    source = tokens(5) if build is t5 else torch.randn(1, 8, 20)
    cache = kvcompat.EncoderDecoderCache(CompressedCache(model, method, budget=8), kvcompat.DynamicCache())
    step(model, source, cache, decoder_input_ids=tokens(14))
    assert (cache.self_attention_cache.kept_positions(0) >= 0).sum() < 4 * 14
    with pytest.raises(CacheError, match="takes EncoderDecoderCache"):
        step(model, source, CompressedCache(model, keep=0.5), decoder_input_ids=tokens(4))
    with pytest.raises(CacheError, match="cross-attention cache cannot evict"):
        kvcompat.EncoderDecoderCache(kvcompat.DynamicCache(), CompressedCache(model, keep=0.5))
