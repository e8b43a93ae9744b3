"""A tiny model with random weights, of any family: its default config with every size that we know of made small."""

import torch
import transformers
from quirks import QUIRKS
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "vision": getattr(modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", {}),
}
VOCAB, WIDTH, HEADS, WINDOW = 128, 64, 4, 8
MOST_WEIGHTS = 40_000_000

DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth"
DEPTHS += " num_encoder_layers num_blocks"
SIZES = [
    (VOCAB, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    (WIDTH, "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width embedding_dim"),
    (WIDTH, "audio_hidden_size out_hidden_size attention_hidden_size input_embedding_size output_embedding_size"),
    (HEADS, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    (HEADS, "num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads"),
    (HEADS, "linear_num_value_heads linear_num_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads num_global_key_value_heads"),
    (2, "linear_num_key_heads zero_expert_num"),
    (32, "index_n_heads"),  # with few, many tokens tie at a score of 0
    (16, "head_dim d_kv kv_channels dim_head d_head v_head_dim swa_head_dim swa_v_head_dim global_head_dim"),
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim qk_head_dim"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input mamba_d_head mamba_head_dim mamba_headdim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank adapter_rank"),
    (8, "mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_state ssm_state_size state_size"),
    (8, "mamba_chunk_size chunk_size"),
    (2 * WIDTH, "mamba_d_ssm"),
    (48, "intermediate_size ffn_dim d_ff dff n_inner d_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dim_ff"),
    (48, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp"),
    (48, "expert_ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size feed_forward_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    (1, "n_group num_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (WINDOW, "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size"),
    (WINDOW, "index_topk"),
    (256, "max_position_embeddings n_positions max_seq_len"),
]
SMALL = {name: size for size, names in SIZES for name in names.split()}


def _depth(settings, depth):
    """The fewest first layers among which every kind of layer occurs."""
    patterns = [value for value in settings.values() if isinstance(value, list) and len(value) == depth]
    kinds = [list(map(str, pattern)) for pattern in patterns]
    needed = max((max(map(each.index, each)) + 1 for each in kinds if len(set(each)) < 5), default=2)
    return min(max(needed, 2), depth)


def shrunk(config):
    """The arguments for a small config like this one."""
    settings = config.to_dict()
    changes = {}
    depths = {name: settings[name] for name in DEPTHS.split() if isinstance(settings.get(name), int)}
    for name, depth in depths.items():
        changes[name] = kept = _depth(settings, depth)
        lists = {key: value for key, value in settings.items() if isinstance(value, list) and len(value) == depth > 4}
        changes |= {key: value[:kept] for key, value in lists.items()}
    for name, value in settings.items():
        if isinstance(part := vars(config).get(name), transformers.PretrainedConfig):
            changes[name] = {**shrunk(part), **({"model_type": part.model_type} if part.model_type else {})}
        elif name in SMALL and type(value) is int and value > 0:
            changes[name] = min(value, SMALL[name])
        elif name in ("head_dim", "num_key_value_heads") and value is None:
            changes[name] = SMALL[name]
        elif name.endswith(("token_id", "token_index")) and value is not None and max(torch.tensor(value).view(-1)) > 2:
            changes[name] = VOCAB - 1 - sum(key.endswith(("token_id", "token_index")) for key in changes)
    if "kv_lora_rank" in settings or settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads"):
        changes["num_key_value_heads"] = changes.get("num_attention_heads", HEADS)
    if "qk_rope_head_dim" in changes and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    if "is_decoder" in settings and not settings.get("is_encoder_decoder"):
        changes["is_decoder"] = True
    return changes


def build(kind, family):
    names = KINDS[kind][family]
    model_class = getattr(transformers, names if isinstance(names, str) else names[0])
    quirks = QUIRKS.get(family, {})
    if "text_config" not in model_class.config_class.sub_configs:  # the family's language model alone
        quirks = quirks.get("text_config", quirks)
    config = model_class.config_class(**_merged(shrunk(model_class.config_class()), quirks))
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in model_class(config).parameters())
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = model_class(config).eval()
    if config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 0
    for name, weight in model.named_parameters():  # large enough for a fault in a cache to show
        if weight.ndim > 1 and "A_log" not in name and "norm" not in name:
            weight.data.normal_(0, 1.2 / max(weight.shape[-1], 16) ** 0.5)
    return model


def _merged(settings, changes):
    nested = {
        name for name, value in changes.items() if isinstance(value, dict) and isinstance(settings.get(name), dict)
    }
    return {**settings, **changes, **{name: _merged(settings[name], changes[name]) for name in nested}}
