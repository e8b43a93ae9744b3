"""An attached model skips work only where it can prove that the result is the same."""

import copy
import functools
import sys

import pytest
import saved
import torch
import torch.nn.utils.prune
import transformers
from harness import (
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
from kvcompat.reuse.hashing import tensor_digest

pytestmark = full
TEXT, OTHER = tokens(40), tokens(60, seed=9)


def mlp(model, layer=0):
    return model.model.layers[layer].mlp


def add_hook(model, patch):
    mlp(model).register_forward_hook(lambda _, args, output: output + torch.linspace(-3, 3, 32))


def replace_forward(model, patch):
    own = mlp(model).forward
    mlp(model).forward = functools.wraps(own)(lambda states: -own(states))


def borrow_forward(model, patch):
    mlp(model).forward = mlp(model, 1).forward


def patch_class(model, patch):
    patch.setattr(type(mlp(model)), "forward", lambda self, states: self.down_proj(self.up_proj(states)))


def patch_function(model, patch):
    patch.setattr(sys.modules[type(mlp(model)).__module__], "rotate_half", lambda states: states.flip(-1))


def swap_modules(model, patch):
    model.model.layers[0].mlp, model.model.layers[1].mlp = mlp(model, 1), mlp(model)


def other_activation(model, patch):
    mlp(model).act_fn = torch.nn.Tanh()


def prune(model, patch):
    torch.nn.utils.prune.l1_unstructured(mlp(model).up_proj, "weight", 0.5)


def other_frequencies(model, patch):
    model.model.rotary_emb.inv_freq[1] *= 3


def other_scale(model, patch):
    model.model.layers[0].self_attn.scaling = 1.0


def one_embedding_row(model, patch):
    model.model.embed_tokens.weight.data[TEXT[0, 20]] += 1


def other_setting(model, patch):
    model.config.num_hidden_layers = 1


CHANGES = {
    add_hook: "hook",
    replace_forward: "replaced",
    borrow_forward: "replaced",
    patch_class: "replaced|code of|modules",
    patch_function: "replaced|code of",
    swap_modules: "weights",
    other_activation: "modules",
    prune: "weights|hook",
    other_frequencies: "frequencies",
    other_scale: "scaling",
    one_embedding_row: "weights",
    other_setting: "num_hidden_layers",
}


@pytest.mark.parametrize("trust_hooks", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_computes_the_prompt_again(change, trust_hooks, monkeypatch):
    model, reference, cache = kvcompat.attach(decoder(), trust_hooks=trust_hooks), decoder(), DynamicCache()
    generates_right(model, TEXT, cache, reference)
    change(model, monkeypatch), change(reference, monkeypatch)
    generates_right(model, TEXT, cache, reference)
    assert cache.last_reuse[:2] == (0, 40)
    assert any(word in cache.last_reuse.reason for word in CHANGES[change].split("|")), cache.last_reuse


@pytest.mark.parametrize("setting", [{"rope_type": "linear", "factor": 1.5}, {"rope_type": "yarn", "factor": 1.5}])
def test_the_same_weights_under_another_rope_type(setting):
    cache, changes = filled(attached(), TEXT, DynamicCache()), {"rope_scaling": setting}
    generates_right(attached(**copy.deepcopy(changes)), TEXT, cache, decoder(**changes))


def test_dropout_is_never_reused_but_training_mode_alone_is():
    for rate, reused in ((0.5, 0), (0.0, 39)):
        model, cache = attached(attention_dropout=rate).train(), DynamicCache()
        generate(model, TEXT, cache), generate(model, TEXT, cache)
        assert cache.last_reuse.reused == reused
        generates_right(model.eval(), TEXT, cache, decoder())


def test_the_digest_of_a_weight_reads_every_number():
    weight = torch.randn(301, 257)
    digest = tensor_digest(weight)
    assert digest not in map(tensor_digest, (weight.T, -weight, weight.flip(0)))
    for index in range(0, weight.numel(), 997):
        for partner in (2, 2 * 509):  # sign bits that would cancel in one sum
            changed = weight.flatten().clone()
            changed[[index | 1, ((index | 1) + partner) % 77_356]] *= -1
            assert tensor_digest(changed.view_as(weight)) != digest
    assert tensor_digest(torch.cat([weight[0, :1], weight.flatten()])[1:].view_as(weight)) == digest


# Users' code sees what it would see without `attach`.


def shapes_seen(model):
    shapes = []
    mlp(model).register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    return shapes


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_hook_sees_every_row_and_token_unless_it_is_trusted(options):
    ids = left_padded(torch.cat([tokens(300), OTHER], 1), tokens(301))
    models = attached(), decoder(), kvcompat.attach(decoder(), trust_hooks=True)
    ours, theirs, trusted = map(shapes_seen, models)
    caches = [DynamicCache(), None, DynamicCache()]
    results = [generate(model, ids, cache, **options) for model, cache in zip(models, caches, strict=True)]
    assert ours == theirs and trusted[0] == (1, 300)
    same(results[0], results[1]), same(results[2], results[1])
    generate(models[0], ids, caches[0]), generate(models[2], ids, caches[2])
    assert "trust_hooks=True" in caches[0].last_reuse.reason and caches[2].last_reuse.reused >= 300


def test_a_hook_with_state_is_not_taken_for_the_same():
    strength, model, reference, cache = [1.0], attached(), decoder(), DynamicCache()
    for each in (model, reference):
        mlp(each).register_forward_hook(lambda _, args, output: output * strength[0])
    for strength[0] in (1.0, 2.0):
        generates_right(model, TEXT, cache, reference)


def test_a_hook_on_attention_gets_real_tensors():
    model, masks = attached(), []
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, args, named: masks.append(named["attention_mask"]), with_kwargs=True)
    generate(model, left_padded(tokens(9), tokens(5)))
    assert {type(mask) for mask in masks} == {torch.Tensor}


def test_an_adapter_for_each_row():
    peft = pytest.importorskip("peft")

    def tuned():
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(decoder(), config).eval()

    options = {"adapter_names": ["default", "__base__"]}
    for ids in (tokens(300).repeat(2, 1), left_padded(tokens(300), TEXT)):
        same(generate(kvcompat.attach(tuned()), ids, DynamicCache(), **options), generate(tuned(), ids, **options))


def with_lora(model, folder):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


def on_disk(model, folder):
    pytest.importorskip("accelerate")
    model.save_pretrained(folder)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"), "cpu")
    places["model.layers.1"] = "disk"
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=folder / "off")


@pytest.mark.parametrize("prepare", [with_lora, on_disk, lambda model, folder: model])
@pytest.mark.parametrize("attach_first", [False, True])
def test_known_hooks_leave_reuse_on(prepare, attach_first, tmp_path):
    model, cache = kvcompat.attach(prepare(attached() if attach_first else decoder(), tmp_path)), DynamicCache()
    for word in (5, 6, 7):
        generates_right(model, torch.cat([TEXT, torch.full((1, 5), word)], 1), cache, output_hidden_states=True)
    assert cache.last_reuse[:2] == (40, 5)


def test_a_cache_filled_through_the_base_model_is_reused():
    model, cache = attached(), DynamicCache()
    model.model(TEXT[:, :30], past_key_values=cache, use_cache=True)
    generates_right(model, TEXT, cache, decoder())
    assert cache.last_reuse.reused == 30


# `forward` has the same guards.


@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize("through_a_file", [False, True])
def test_forward_refuses_the_keys_of_other_weights_until_they_are_trusted(count, through_a_file, tmp_path):
    first, second = attached(), attached(initializer_range=0.2)
    cache = filled(first, TEXT[:, :30], DynamicCache())
    if through_a_file:
        cache.save(tmp_path / "cache")
        cache = kvcompat.load(tmp_path / "cache")
    with pytest.raises(CacheError, match=r"weights.*trust\(\)"):
        step(second, TEXT[:, 30 : 30 + count], cache)
    right = step(decoder(initializer_range=0.2), TEXT[:, 30:], filled(decoder(), TEXT[:, :30], DynamicCache()))
    close(step(second, TEXT[:, 30:], cache.trust()), right)


def test_forward_notices_a_weight_written_between_two_tokens():
    model = attached()
    cache = filled(model, TEXT, DynamicCache())
    step(model, tokens(1), cache)
    mlp(model).up_proj.weight[0, 0] += 1
    with pytest.raises(CacheError, match="weights"):
        step(model, tokens(1), cache)


def test_tokens_fed_singly_by_hand_are_computed_again():
    """Their model was not fingerprinted, and here it was another."""
    model = attached()
    cache = filled(model, TEXT[:, :30], DynamicCache())
    mlp(model).up_proj.weight.data.neg_()
    step(model, TEXT[:, 30:31], cache)
    mlp(model).up_proj.weight.data.neg_()
    generates_right(model, TEXT, cache, decoder())
    assert cache.last_reuse.reused == 30


def test_training_goes_on_from_keys_of_earlier_weights():
    model = attached().train()
    cache = filled(model, TEXT[:, :30], DynamicCache())
    mlp(model).up_proj.weight.add_(0.1)
    step(model, TEXT[:, 30:], cache.detach())
    generate(model.eval(), TEXT, cache)
    assert cache.last_reuse.reused == 0


def test_a_file_of_format_1_is_checked_by_its_samples():
    model = saved.model_for("configured")
    mlp(model).up_proj.weight.neg_()
    with pytest.raises(CacheError, match="weights"):
        step(model, saved.IDS[:, 16:], kvcompat.load(saved.FOLDER / "format1" / "configured.safetensors"))


def test_trust_keeps_a_steered_prompt_but_not_for_other_tokens():
    model, reference, results = attached(), decoder(), []
    for each, trust in ((model, DynamicCache.trust), (reference, lambda cache: cache)):
        with mlp(each).register_forward_hook(lambda _, args, output: -output):
            cache = filled(each, TEXT[:, :30], DynamicCache())
        results.append((generate(each, TEXT, trust(cache)), cache))
    same(results[0][0], results[1][0])
    generates_right(model, OTHER, results[0][1], reference)


# The record is kept through everything.


class Delegating(DynamicCache):
    def update(self, keys, values, layer_idx, cache_kwargs=None):
        return super().update(keys, values, layer_idx, cache_kwargs)


def test_a_subclass_is_continued_but_never_answers_another_prompt():
    model, cache = attached(), Delegating()
    reply = generates_right(model, TEXT, cache, decoder())
    generates_right(model, torch.cat([reply, tokens(3)], 1), cache, decoder())
    with pytest.raises(CacheError, match="update of its own"):
        generate(model, OTHER, cache)
    assert cache.get_seq_length() == 52


def by_assignment(cache):
    for index in range(2):
        cache.key_cache[index], cache.value_cache[index] = (each[:, :, :30].clone() for each in cache[index])
    return cache


REBUILT = [by_assignment, DynamicCache, lambda cache: DynamicCache.from_batch_splits(cache.batch_split(2, 1))]


@pytest.mark.parametrize("rebuild", REBUILT)
def test_a_rebuilt_cache_still_knows_its_tokens(rebuild):
    model, ids = attached(), tokens(40, rows=2)
    for prompt, reused in ((torch.cat([ids[:, :25], OTHER.expand(2, -1)], 1), 25), (tokens(60, 2, seed=9), 0)):
        cache = rebuild(filled(model, ids, DynamicCache()))
        generates_right(model, prompt, cache, decoder())
        assert cache.last_reuse.reused == reused


@pytest.mark.parametrize("by_layer", [False, True])
def test_rows_that_were_swapped_by_hand(by_layer):
    model, ids = attached(), tokens(40, rows=2)
    cache = filled(model, ids[:, :30], DynamicCache())
    for layer in cache.layers:
        if by_layer:
            layer.reorder_cache(torch.tensor([1, 0]))
        else:
            layer.keys, layer.values = layer.keys.flip(0), layer.values.flip(0)
    if by_layer:
        generates_right(model, ids.flip(0), cache, decoder())
    else:
        with pytest.raises(CacheError, match="order of the rows"):
            generate(model, ids.flip(0), cache)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda model: DynamicCache(), lambda model: static(model, 80, 1)])
def test_compiled_steps_are_recorded(make):
    torch.compiler.reset()
    model, reference = attached(), decoder()
    model.forward, cache = torch.compile(model.forward, backend="eager", dynamic=True), make(model)
    reply = generates_right(model, TEXT, cache, reference)
    generates_right(model, torch.cat([reply[:, :43], tokens(4, seed=5)], 1), cache, reference)
    assert cache.last_reuse.reused == 43
    cache.reset()
    step(model, TEXT, cache)
    generates_right(model, OTHER, cache, reference)


@pytest.mark.parametrize("row", [0, 1])
def test_the_row_that_shares_least_decides(row):
    model, ids = attached(), tokens(40, rows=2)
    cache = filled(model, ids, DynamicCache())
    ids[row, 10:] = OTHER[0, :30]
    generates_right(model, ids, cache, decoder())
    assert cache.last_reuse.reused == 10


def test_the_record_follows_rows_that_are_selected():
    model, ids = attached(), tokens(40, rows=3)
    cache = filled(model, ids[:, :30], DynamicCache())
    cache.batch_select_indices(torch.tensor([2, 0]))
    generates_right(model, ids[[0, 2]], cache, decoder())
    assert cache.last_reuse.reused == 30


# Contents that cannot be computed again.


def soft_prompt(model):
    embeddings = torch.randn(1, 10, 32, generator=torch.Generator().manual_seed(0))
    return filled(model, None, DynamicCache(), inputs_embeds=embeddings)


def by_hand(model):
    return DynamicCache.from_legacy_cache(soft_prompt(model).to_legacy_cache())


def edited(model):
    cache = filled(model, TEXT[:, :10], DynamicCache())
    cache.layers[1].values[:, :, 3] = 0
    return cache


@pytest.mark.parametrize("make", [soft_prompt, by_hand, edited])
def test_they_stand_for_the_first_prompt_and_no_other(make):
    model, reference = attached(), decoder()
    cache = make(model)
    for ids in (TEXT, torch.cat([TEXT[:, :12], OTHER], 1)):
        same(generate(model, ids, cache), generate(reference, ids, make(reference)))
    with cache.temporary():
        generates_right(model, OTHER, cache, reference)
    one_embedding_row(model, None)
    with pytest.raises(CacheError, match="cannot be computed again"):
        generate(model, TEXT, cache)
    generate(model, TEXT, cache.trust())
    assert cache.last_reuse.reused == 12


def test_a_soft_prompt_holds_only_as_a_whole():
    model = attached()
    cache = soft_prompt(model)
    generate(model, TEXT, cache)
    generates_right(model, torch.cat([TEXT[:, :4], OTHER], 1), cache, decoder())
    with pytest.raises(CacheError, match="unknown origin"):
        generate(model, TEXT[:, :6], soft_prompt(model))


def test_a_padded_batch_on_a_soft_prompt():
    model, rows = attached(), [TEXT, torch.cat([TEXT[:, :10], tokens(7, seed=3)], 1)]
    together = generate(model, left_padded(*rows), soft_prompt(model))
    alone = [torch.stack(generate(decoder(), row, soft_prompt(decoder())).scores) for row in rows]
    close(torch.stack(together.scores), torch.cat(alone, 1))


def test_embeddings_are_reused_by_their_contents():
    model, cache, embeddings = attached(), DynamicCache(), torch.randn(1, 30, 32)
    changed = torch.cat([embeddings[:, :20], -embeddings[:, 20:]], 1)
    for each, reused in ((embeddings, 0), (changed, 20)):
        options = {"inputs_embeds": each, "max_new_tokens": 3, "output_scores": True, "return_dict_in_generate": True}
        same(model.generate(**options, past_key_values=cache), decoder().generate(**options))
        assert cache.last_reuse.reused == reused


def test_embeddings_that_ids_have_matched_stand_for_no_other_ids():
    model, cache = attached(), DynamicCache()
    model.generate(inputs_embeds=model.get_input_embeddings()(TEXT), past_key_values=cache, max_new_tokens=2)
    generate(model, torch.cat([TEXT[:, :20], OTHER[:, :9]], 1), cache, new=1)
    assert cache.last_reuse.reused == 20
    generates_right(model, torch.cat([TEXT[:, 20:], OTHER], 1), cache, decoder())


# Positions.


@since("4.50")
@pytest.mark.parametrize("family", ["Phi3", "Llama"])
def test_longrope_changes_every_key_at_its_switch(family):
    def build():
        rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
        rope |= {"original_max_position_embeddings": 12, "factor": 4.0} if family == "Llama" else {}
        return decoder(family, original_max_position_embeddings=12, max_position_embeddings=48, rope_scaling=rope)

    model, reference, ids = kvcompat.attach(build()), build(), tokens(15)
    cache = filled(model, ids[:, :11], DynamicCache())
    for length in (12, 13, 14):
        close(step(model, ids[:, length - 1 : length], cache), uncached(reference, ids[:, :length])[:, -1:])
    cache.truncate(8)
    close(step(model, ids[:, 8:10], cache), uncached(reference, ids[:, :10])[:, 8:])
    for length in (10, 15, 9):
        got = generate(model, ids[:, :length], cache)
        right = [uncached(reference, got.sequences[:, : length + index])[:, -1] for index in range(5)]
        close(torch.stack(got.scores), torch.stack(right))


@pytest.mark.parametrize("keep", [None, 1.0])
def test_padded_questions_that_begin_with_the_same_word(keep):
    model = attached()
    cache = filled(model, TEXT[:, :30], DynamicCache() if keep is None else kvcompat.CompressedCache(model, keep=keep))
    fed = count_tokens(model)
    for word in (33, 100):
        start = torch.cat([TEXT, OTHER], 1)[:, :word]
        ids = left_padded(*(torch.cat([start, tokens(length, seed=length)], 1) for length in (5, 2)))
        generates_right(model, ids, cache, decoder())
        assert cache.last_reuse.reused >= 30
    assert max(fed) < 70


def test_a_cut_does_not_reach_what_a_compressed_sliding_layer_has_dropped():
    model, text = decoder("Mistral", sliding_window=24), tokens(100)
    cache = kvcompat.CompressedCache(model, "keydiff", keep=1.0)
    generate(model, torch.cat([text, TEXT], 1), cache)
    generates_right(model, torch.cat([text, OTHER[:, :5]], 1), cache, decoder("Mistral", sliding_window=24))
