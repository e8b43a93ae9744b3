"""What `nox -s families` has found in attached models, so that the quick suite guards it too."""

import pytest
import torch
from harness import (
    attached,
    close,
    decoder,
    filled,
    generate,
    generates_right,
    left_padded,
    linear_hybrid,
    since,
    static,
    step,
    tokens,
    uncached,
)

import kvcompat
from kvcompat import CacheError, DynamicCache

JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "num_experts": 2}


@since("4.57")
def test_the_mask_of_an_idle_cross_attention_does_not_stop_reuse():
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "forced_eos_token_id": None}
    model, cache = attached("Bart", **sizes), DynamicCache()
    generate(model, tokens(12), cache, new=1)
    generates_right(model, torch.cat([tokens(12), tokens(3, seed=2)], 1), cache, decoder("Bart", **sizes))
    assert cache.last_reuse.reused == 12


@since("5.24")
def test_a_model_that_forgets_its_recurrent_state_in_a_chunk():
    model, reference, ids = attached("Jamba", **JAMBA), decoder("Jamba", **JAMBA), tokens(12)
    cache = filled(model, ids[:, :8], DynamicCache(config=model.config))
    with pytest.raises(CacheError, match="one at a time"):
        step(model, ids[:, 8:], cache)
    close(step(model, ids[:, 8:9], cache), uncached(reference, ids)[:, 8:9])
    generates_right(model, ids, cache, reference)
    assert cache.last_reuse.reused == 0 and "recurrent state" in cache.last_reuse.reason


@since("5.24")
def test_a_model_that_keeps_its_recurrent_state_in_a_chunk():
    model = kvcompat.attach(linear_hybrid())
    cache = filled(model, tokens(12)[:, :8], DynamicCache(config=model.config))
    generates_right(model, tokens(12), cache, linear_hybrid())
    assert cache.last_reuse.reused == 8


@since("5.24")
def test_beams_in_a_static_layer_that_reorders_in_place():
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    sizes = {**latent, "num_key_value_heads": 4, "index_head_dim": 16, "index_n_heads": 4}
    model = attached("DeepseekV32", **sizes)
    generates_right(model, tokens(9), static(model), decoder("DeepseekV32", **sizes), num_beams=3)


@since("5.24")
def test_rows_that_are_computed_apart_in_a_model_that_adds_layers_to_its_cache():
    loops = dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2)
    sizes = {**loops, "num_hidden_layers": 6, "layer_types": ["full_attention", "mlp"] * 3, "head_dim": 8}
    model, ids = attached("Dory", **sizes), left_padded(tokens(110), tokens(5, seed=2))
    cache = DynamicCache(config=model.config)
    generates_right(model, ids, cache, decoder("Dory", **sizes))
    assert len(cache) > 3


@since("5.24")
def test_a_static_layer_of_transformers_own_has_its_empty_slots_masked():
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
    model, ids = attached("FalconH1", head_dim=8, **mamba), tokens(9)
    cache = filled(model, ids[:, :8], static(model))
    close(step(model, ids[:, 8:], cache, position_ids=torch.tensor([[8]])), uncached(model, ids)[:, 8:])


@since("5.24")
def test_padded_rows_in_a_purely_recurrent_model():
    model = attached("Mamba")
    cache = DynamicCache(config=model.config)
    generates_right(model, left_padded(tokens(9), tokens(4, seed=2)), cache, decoder("Mamba"))


@since("4.56")
def test_a_model_that_reads_a_layer_before_it_updates_it():
    """As Mllama does, here while padded rows share a context."""
    model, context = kvcompat.attach(decoder(), trust_hooks=True), tokens(12)
    cache, read = DynamicCache(config=model.config), []
    model.model.layers[1].register_forward_pre_hook(lambda *_: read.append(cache.layers[1].keys))
    filled(model, context, cache)
    prompts = (torch.cat([context, tokens(length, seed=length)], 1) for length in (2, 5))
    generates_right(model, left_padded(*prompts), cache, decoder())
    assert cache.last_reuse.reused == 12 and read[1].shape == (2, 2, 12, 8)


@since("5.27")
def test_a_static_layer_with_keys_and_a_recurrent_state_refuses_drafts():
    sizes = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4, "head_dim": 8}
    for model in (decoder("FalconH1", **sizes), attached("FalconH1", **sizes)):
        with pytest.raises(CacheError, match="draft"):
            generate(model, tokens(5).repeat(1, 3), static(model, 64), prompt_lookup_num_tokens=3)
