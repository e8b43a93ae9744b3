"""Settings that a family needs to be both tiny and valid, or to use its special layers in a text of 20 tokens."""

ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA3N = {**SHARED_KEYS, "intermediate_size": 48, "activation_sparsity_pattern": [0.0] * 4}
INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
INDEXER |= {"indexer_compress_ratio": 2}
ZAMBA = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2, "use_mamba_kernels": False}
ZAMBA |= {"attention_hidden_size": 128, "attention_head_dim": 32}
BLT_PART = {"hidden_size_global": 64}
SPEECH = {"projector_config": {"encoder_hidden_size": 64}, "encoder_config": {"hidden_dim": 64}}

MAMBA_THEN_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}

QUIRKS = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA_THEN_ATTENTION,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "bailing_hybrid": {"num_expert_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 64, "encoder_config": BLT_PART, "decoder_config": BLT_PART},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**ROPE, "mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "dots1": EXPERTS,
    "encoder-decoder": {"decoder": {"add_cross_attention": True}},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n": {"text_config": GEMMA3N},
    "gemma3n_text": GEMMA3N,
    "gemma4_text": SHARED_KEYS,
    "granite_speech": SPEECH,
    "granite_speech_plus": SPEECH,
    "kolibri1_1": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "qwen2_vl": {"text_config": {"rope_parameters": {**ROPE, "mrope_section": [2, 3, 3]}}},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "vibevoice_asr": {f"{part}_tokenizer_encoder_config": {"num_filters": 2} for part in ("acoustic", "semantic")},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": {**ZAMBA, "hybrid_layer_ids": [1, 3]},
}
