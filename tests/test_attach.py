"""An attached model gives the logits of an untouched one, and does no work twice."""

import copy
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from harness import (
    PAD,
    attached,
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
from kvcompat import CacheError, DynamicCache
from kvcompat.adapters.release import within

pytestmark = full


def checked(model, ids, cache, reference=None, **options):
    """The sequences, and how many tokens the model read."""
    fed = count_tokens(model)
    return generates_right(model, ids, cache, reference or decoder(), **options), sum(fed)


@pytest.mark.parametrize("kind", [None, transformers.DynamicCache, DynamicCache], ids=["none", "stock", "ours"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_any_cache_or_none(kind, options):
    checked(attached(), left_padded(tokens(9), tokens(6, seed=2)), kind and kind(), **options)


@pytest.mark.parametrize(
    "make", [lambda model: None, lambda model: DynamicCache(), lambda model: static(model, 400, 8)]
)
def test_beams_read_each_prompt_once(make):
    model = attached()
    _, fed = checked(model, tokens(300, rows=2), make(model), num_beams=4)
    assert fed == 2 * 300 + 4 * 8


@pytest.mark.parametrize("make", [lambda model: DynamicCache(), static], ids=["dynamic", "static"])
def test_a_loop_of_prompts_reuses_what_they_share(make):
    model = attached()
    cache, start = make(model), tokens(10)
    checked(model, start, cache)
    for length, beams in ((9, 1), (2, 3), (12, 1)):
        _, fed = checked(model, torch.cat([start, tokens(length, seed=length + 1)], 1), cache, num_beams=beams)
        assert fed == length + 4 * beams


def test_a_wholly_cached_prompt_and_a_chat_turn():
    model, ids = attached(), tokens(8)
    cache = filled(model, ids, DynamicCache())
    reply, fed = checked(model, ids, cache)
    assert fed == 1 + 4
    _, fed = checked(model, torch.cat([reply, tokens(3, seed=5)], 1), cache)
    assert fed == 1 + 3 + 4


def test_a_batch_of_chats_continues_in_any_order():
    model, cache = attached(), DynamicCache()
    replies, _ = checked(model, left_padded(tokens(9), tokens(6, seed=2)), cache)
    _, fed = checked(model, torch.cat([replies.flip(0), tokens(3, rows=2, seed=5)], 1), cache)
    assert fed == 2 * (1 + 3 + 4)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("layout", ["equal", "left", "middle"])
@pytest.mark.parametrize("cached", [True, False])
def test_questions_share_one_copy_of_the_context(layout, cached, implementation):
    model, context = attached(attn_implementation=implementation), tokens(400)
    cache = filled(model, context, DynamicCache())
    one_row = cache.nbytes
    if not cached:
        cache.reset()
    for turn in range(2):
        questions = [tokens(4 if layout == "equal" else 1 + row, seed=10 * turn + row + 2) for row in range(6)]
        if layout == "left":
            ids = left_padded(*(torch.cat([context, question], 1) for question in questions))
        else:
            ids = torch.cat([context.expand(6, -1), left_padded(*questions)], 1)
        replies, fed = checked(model, ids, cache, num_beams=1 + turn)
        if cached or turn or layout != "middle":
            assert fed < (100 if cached or turn else 500)
            assert cache.nbytes < 2.5 * one_row
    cache.batch_select_indices([0, 2, 4, 6, 8, 10])
    cache.truncate(ids.shape[1] - 1)
    kvcompat.detach(model)  # whatever the layout inside, the cache shows the caller's
    mask = (ids != PAD).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    right = uncached(model, ids, attention_mask=mask, position_ids=positions)[:, -1:]
    close(
        step(model, replies[:, ids.shape[1] - 1, None], cache, attention_mask=mask, position_ids=positions[:, -1:]),
        right,
    )


@pytest.mark.parametrize("family, changes", [("Llama", {}), ("Mistral", {"sliding_window": 50})])
def test_padding_is_not_computed(family, changes):
    ids = left_padded(*(tokens(length, seed=length) for length in (30, 400, 90)))
    _, fed = checked(attached(family, **changes), ids, None, decoder(family, **changes), num_beams=2)
    assert fed == 30 + 400 + 90 + 4 * 6


def test_a_sliding_window_moves_off_a_shared_prefix():
    model, reference = attached("Mistral", sliding_window=8), decoder("Mistral", sliding_window=8)
    checked(model, tokens(300), DynamicCache(config=model.config), reference, num_beams=2, new=75)


def other_weights(model, ids):
    cache = filled(model, ids, DynamicCache())
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(-1)
    return cache


def one_other_weight(model, ids):
    cache = filled(model, ids, DynamicCache())
    model.model.layers[0].self_attn.v_proj.weight[0, 1] += 5
    return cache


def in_autocast(model, ids):
    with torch.autocast("cpu", torch.bfloat16):
        return filled(model, ids, DynamicCache())


def from_embeddings(model, ids):
    cache = DynamicCache()
    model.generate(inputs_embeds=torch.randn(1, 9, 32), past_key_values=cache, max_new_tokens=1)
    return cache


STALE = {
    "embeddings": from_embeddings,
    "mask": lambda model, ids: filled(model, ids, DynamicCache(), attention_mask=torch.arange(9)[None].ne(2).long()),
    "4d mask": lambda model, ids: filled(model, ids, DynamicCache(), attention_mask=torch.zeros(1, 1, 9, 9)),
    "positions": lambda model, ids: filled(model, ids, DynamicCache(), position_ids=torch.arange(9)[None] * 3),
    "unattached model": lambda model, ids: filled(decoder(), tokens(9, seed=8), DynamicCache()),
    "another model": lambda model, ids: filled(attached(initializer_range=0.2), ids, DynamicCache()),
    "weights": other_weights,
    "one weight": one_other_weight,
    "autocast": in_autocast,
}


@pytest.mark.parametrize("fill", STALE.values(), ids=STALE)
def test_tokens_alone_do_not_identify_a_prefix(fill):
    model, ids = attached(), tokens(12)
    cache = fill(model, ids[:, :9])
    generates_right(model, ids, cache)


def test_a_prefix_that_the_user_put_in_is_trusted():
    model, ids = attached(), tokens(12)
    cache = DynamicCache.from_legacy_cache(filled(decoder(), ids[:, :9], DynamicCache()).to_legacy_cache())
    assert checked(model, ids, cache)[1] == 3 + 4
    checked(model, torch.cat([ids[:, :9], tokens(6, seed=4)], 1), cache)


def test_generate_from_embeddings_on_a_used_cache():
    model, cache, embeds = attached(), DynamicCache(), torch.randn(2, 1, 7, 32)
    for each in embeds:
        options = {
            "inputs_embeds": each,
            "attention_mask": torch.ones(1, 7).long(),
            "max_new_tokens": 4,
            "num_beams": 2,
        }
        assert torch.equal(model.generate(**options, past_key_values=cache), decoder().generate(**options))


@pytest.mark.parametrize(
    "options", [{"prompt_lookup_num_tokens": 3}, pytest.param({"prefill_chunk_size": 4}, marks=since("4.52"))]
)
def test_other_ways_to_generate_on_a_used_cache(options):
    model, cache = attached(), DynamicCache()
    for seed in (2, 3):
        ids = torch.cat([tokens(4).repeat(1, 2), tokens(6, seed=seed)], 1)
        got = generate(model, ids, cache, **options).sequences
        # On 5.2 transformers gives every chunk of a prompt the positions of the last one, with any cache.
        right = generate(decoder(), ids, **(options if within("5.2", "5.3") else {}))
        assert got.tolist() == right.sequences.tolist()


def test_an_attached_assistant():
    got = generate(attached(), tokens(9), assistant_model=attached(num_hidden_layers=1), new=8).sequences
    assert got.tolist() == generate(decoder(), tokens(9), new=8).sequences.tolist()


def test_custom_4d_mask_with_a_bias_for_each_head():
    ids, mask = tokens(9, rows=2), torch.randn(2, 4, 9, 9)
    got, right = (step(model, ids, DynamicCache(), attention_mask=mask) for model in (attached(), decoder()))
    close(got, right)


def test_custom_scale():
    assert kvcompat.verify(attached("Granite", attention_multiplier=0.9), DynamicCache)


@since("4.51")
def test_keys_and_values_of_different_widths_on_a_shared_prefix():
    widths = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6, "kv_lora_rank": 8, "q_lora_rank": 8}
    changes = {**widths, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    checked(attached("DeepseekV3", **changes), tokens(300), None, decoder("DeepseekV3", **changes), num_beams=2)


def test_dropout_and_gradients_are_the_models_own():
    results = []
    for model in (attached(attention_dropout=0.5).train(), decoder(attention_dropout=0.5).train()):
        torch.manual_seed(0)
        with torch.enable_grad():
            cache = filled(model, tokens(6), DynamicCache())
            step(model, tokens(1), cache).sum().backward()
        results.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    close(*results)


def test_output_attentions():
    models = attached(attn_implementation="eager"), decoder(attn_implementation="eager")
    got, right = (generate(model, tokens(300), num_beams=2, output_attentions=True, new=2) for model in models)
    for index in (0, 1):
        close(torch.stack(got.attentions[index]), torch.stack(right.attentions[index]))


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
def test_either_keyword_without_a_warning(name):
    model, ids, cache = attached(), tokens(6), DynamicCache()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        model(ids[:, :3], **{name: cache})
        model.generate(ids, max_new_tokens=2, **{name: cache})
    assert cache.get_seq_length() == 7
    with pytest.raises(CacheError, match="only one"):
        model(ids, past_key_values=cache, cache=DynamicCache())


def test_attach_touches_nothing_else_and_detach_undoes_it(tmp_path):
    model = decoder()
    before = [dict(vars(module)) for module in model.modules()], copy.deepcopy(vars(model.config))
    sibling = type(model)(model.config)
    kvcompat.attach(kvcompat.attach(model))
    assert vars(model.config) == before[1]
    assert not isinstance(generate(sibling, tokens(4)).past_key_values, kvcompat.Cache)
    kvcompat.detach(model)
    assert [vars(module) for module in model.modules()] == before[0]
    kvcompat.attach(model).save_pretrained(tmp_path)
    assert "kvcompat" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_attached_model_uses_its_own_weights(duplicate):
    model = attached()
    twin = duplicate(model)
    model.lm_head.weight.zero_()
    assert checked(twin, tokens(9), None, num_beams=2)[1] == 9 + 8


def test_two_threads_share_one_model():
    model, prompts = attached(), [tokens(270 + seed, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda ids: generate(model, ids, DynamicCache(), num_beams=2), prompts))
    for ids, got in zip(prompts, results, strict=True):
        same(got, generate(decoder(), ids, num_beams=2))


def test_a_model_without_the_attention_interface_runs_but_refuses_what_needs_it():
    model = attached("Falcon", num_kv_heads=2, new_decoder_architecture=True)
    if model.kvcompat.attention_config:
        pytest.skip("Falcon has the attention interface on this release")
    generates_right(model, tokens(300), DynamicCache(), num_beams=2)
    with pytest.raises(CacheError, match="attention interface"):
        kvcompat.CompressedCache(model, keep=0.5)


def test_only_models_can_be_attached():
    with pytest.raises(CacheError, match="transformers model"):
        kvcompat.attach(torch.nn.Linear(2, 2))
