"""The removed names that `install()` brings back. They are listed here because the shims themselves import torch."""

import re

_FAMILY = r"models\.(cohere|gemma2?|glm|gpt_neox|llama|mistral|mixtral|phi3?|qwen2|qwen2_moe)\.\w+"
_PROBES = (
    r"is_(safetensors|torch_(sdpa|compile|bf16_cpu|fx|tpu)|torchdynamo|tf|flax|tensorflow_\w+|keras_nlp|ipex|flash_attn)"
    r"_available|is_flash_attn_greater_or_equal_2_10"
)
_PRUNING = "find_pruneable_heads_and_indices|prune_conv1d_layer"

# Patterns of a module, as a path below `transformers`, and of the names in it.
WORKING = {
    "|cache_utils": "(Sink|Hybrid|HybridChunked|SlidingWindow|Offloaded|OffloadedStatic)Cache",
    r"|utils|utils\.import_utils": _PROBES,
    r"utils|utils\.import_utils": "is_(auto_awq|auto_gptq|eetq|ftfy|jieba|quanto|torch_bf16)_available",
    "utils": "cached_property|TRANSFORMERS_CACHE|is_(jax_tensor|tf_tensor|offline_mode|remote_url)",
    r"utils\.generic": "OutputRecorder",
    r"utils|utils\.generic": "LossKwargs",
    "pytorch_utils": rf"{_PRUNING}|is_torch_(greater_or_equal|less)_than_\w+|isin_mps_friendly",
    "modeling_utils": f"{_PRUNING}|SequenceSummary|get_parameter_(device|dtype)|no_init_weights"
    "|Conv1D|apply_chunking_to_forward|prune_linear_layer",
    "modeling_rope_utils": "_compute_default_rope_parameters",
    "activations": "PytorchGELUTanh",
    r"generation|generation\.utils": r"(GreedySearch|Sample|ContrastiveSearch|BeamSearch|BeamSample)\w*Output",
    r"|generation|generation\.logits_process": "LogitsWarper",
    "": "deepspeed|generation_utils",
    "generation_utils": "GenerationMixin",
    _FAMILY: r"\w+(SdpaAttention|FlashAttention2|_DOCSTRING|_FOR_DOC)|logger|math|_prepare_4d_\w*mask(_for_sdpa)?"
    r"|\w+(Linear|DynamicNTK)ScalingRotaryEmbedding|F|logging|inspect|warnings|version|partial"
    r"|(COHERE|GLM|LLAMA|MIXTRAL|QWEN2|QWEN2MOE|GEMMA2?|PHI3?)_ATTENTION_CLASSES|List|Optional|Tuple|Union"
    r"|_get_unpad_data|_flash_attention_forward|flash_attn_supports_top_left_mask|(Loss|FlashAttention)Kwargs"
    r"|is_(flash_attn\w+|torch_(fx|flex_attn)_available|torch_greater_or_equal\w*|torchdynamo_compiling)"
    r"|get_torch_version|ALL_LAYERNORM_LAYERS|AttentionMaskConverter|(BCEWithLogits|CrossEntropy|MSE)Loss"
    r"|(Hybrid|SlidingWindow|Static)Cache|(add|replace)_\w+_docstrings|add_start_docstrings\w*"
    r"|(BaseModel|CausalLM|SequenceClassifier)OutputWithPast|(QuestionAnsweringModel|TokenClassifier)Output",
    r"models\.mistral\.\w+": "MISTRAL_ATTENTION_CLASSES",
    "deepspeed": r"(is_|set_hf_|unset_hf_)?deepspeed_\w+|Hf\w+Config",
    "PreTrainedModel": "get_head_mask|get_extended_attention_mask|invert_attention_mask|_update_causal_mask"
    "|_extract_past_from_model_output|_get_logits_warper|_get_initial_cache_position|_tie_or_clone_weights",
}
# These can be imported, subclassed and tested for, and raise when they are called.
IMPORTABLE = {
    "|cache_utils": "(Quanto|HQQ)QuantizedCache|(Quantized|Static)?CacheConfig|MambaCache",
    "modeling_utils": "Pooler(AnswerClass|EndLogits|StartLogits)|SQuADHead",
    "": "onnx",
    "generation": "beam_(constraints|search)",
    "utils": "model_parallel_utils",
    "onnx": "Onnx(Seq2Seq)?Config(WithPast)?|PatchingSpec|utils",
    r"onnx\.utils": "compute_effective_axis_dimension",
    r"utils\.model_parallel_utils": "(assert|get)_device_map",
    r"|generation\.beam_search": "BeamScorer|(Constrained)?BeamSearchScorer",
    r"|generation\.beam_constraints": "(Disjunctive|Phrasal)?Constraint",
}


def _is_listed(table: dict[str, str], origin: str) -> bool:
    module, _, name = origin.removeprefix("transformers.").rpartition(".")
    return any(re.fullmatch(modules, module) and re.fullmatch(names, name) for modules, names in table.items())


def is_restored(origin: str) -> bool:
    return _is_listed(WORKING, origin)


def is_importable(origin: str) -> bool:
    return _is_listed(IMPORTABLE, origin)
