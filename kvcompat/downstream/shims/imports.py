"""Helpers that old files import."""

import functools
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypedDict

import torch
import transformers
from transformers import activations, pytorch_utils
from transformers.generation import utils as generation
from transformers.utils import import_utils

from kvcompat.downstream import old_layers
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.removed import export, refusal


class LossKwargs(TypedDict, total=False):
    num_items_in_batch: int | None


def _answer(value: bool) -> Any:
    return lambda *args, **kwargs: value


def helpers(patches: Patches) -> None:
    """Removed probes, constants and small layers import from where they were."""
    always = ("safetensors", "torch_sdpa", "torch_compile", "torchdynamo", "torch_bf16_cpu")
    never = ("torch_fx", "torch_tpu", "tf", "flax", "tensorflow_text", "tensorflow_probability", "keras_nlp", "ipex")
    probes = {f"is_{name}_available": _answer(name in always) for name in (*always, *never)}
    packages = {"auto_awq": "awq", **{name: name for name in ("auto_gptq", "eetq", "ftfy", "jieba", "quanto")}}
    probes |= {f"is_{name}_available": _answer(find_spec(package) is not None) for name, package in packages.items()}
    probes["is_torch_bf16_available"] = import_utils.is_torch_bf16_gpu_available
    probes["is_torch_fx_proxy"] = lambda value: isinstance(value, torch.fx.Proxy)
    probes["is_flash_attn_available"] = import_utils.is_flash_attn_2_available
    probes["is_flash_attn_greater_or_equal_2_10"] = lambda: import_utils.is_flash_attn_greater_or_equal("2.1.0")
    export(patches, "utils.import_utils", probes)
    export(patches, "utils", probes | {"LossKwargs": LossKwargs, "cached_property": functools.cached_property}, True)
    constants = import_module("huggingface_hub.constants")
    others = {name: _answer(False) for name in ("is_tf_tensor", "is_jax_tensor")}
    others["is_remote_url"] = lambda location: str(location).startswith(("http://", "https://"))
    others["is_offline_mode"] = lambda: constants.HF_HUB_OFFLINE
    others["TRANSFORMERS_CACHE"] = constants.HF_HUB_CACHE
    export(patches, "utils", others)
    export(patches, "utils.generic", {"LossKwargs": LossKwargs})

    # kvcompat needs torch 2.6
    versions = ("1_11", "1_12", "1_13", "2_0", "2_1", "2_2", "2_3", "2_4", "2_5", "2_6")
    tools: dict[str, Any] = {f"is_torch_greater_or_equal_than_{version}": True for version in versions}
    tools |= {"is_torch_less_than_1_11": False, "isin_mps_friendly": torch.isin}
    pruning = ("find_pruneable_heads_and_indices", "prune_conv1d_layer")
    export(patches, "pytorch_utils", tools | {name: getattr(old_layers, name) for name in pruning})
    moved = ("Conv1D", "ALL_LAYERNORM_LAYERS", "apply_chunking_to_forward", "prune_linear_layer", *pruning)
    modeling = {name: getattr(pytorch_utils, name) for name in moved}
    for name in ("PoolerAnswerClass", "PoolerEndLogits", "PoolerStartLogits", "SQuADHead"):
        modeling[name] = refusal(name, "copy the class into your code")
    modeling["SequenceSummary"] = old_layers.sequence_summary
    modeling["get_parameter_device"] = lambda module: next(module.parameters()).device
    modeling["get_parameter_dtype"] = lambda module: transformers.PreTrainedModel.dtype.fget(module)
    modeling["no_init_weights"] = old_layers.no_init_weights
    export(patches, "modeling_utils", modeling)
    export(patches, "activations", {"PytorchGELUTanh": type(activations.ACT2FN["gelu_pytorch_tanh"])})

    outputs = {}
    for mode in ("GreedySearch", "Sample", "ContrastiveSearch", "BeamSearch", "BeamSample"):
        for kind in ("DecoderOnly", "EncoderDecoder"):
            outputs[f"{mode}{kind}Output"] = getattr(generation, f"Generate{'Beam' * ('Beam' in mode)}{kind}Output")
        outputs[f"{mode}Output"] = outputs[f"{mode}DecoderOnlyOutput"] | outputs[f"{mode}EncoderDecoderOutput"]
    warper = {"LogitsWarper": transformers.LogitsProcessor}
    export(patches, "generation.utils", outputs)
    export(patches, "generation.logits_process", warper, top_level=True)
    export(patches, "generation", outputs | warper)


def modules(patches: Patches) -> None:
    """Removed modules import. `transformers.deepspeed` works; ONNX export, `parallelize` and beam scorers refuse."""
    deepspeed = vars(import_module("transformers.integrations.deepspeed"))
    export(patches, "deepspeed", {name: value for name, value in deepspeed.items() if not name.startswith("_")})
    export(patches, "generation_utils", {"GenerationMixin": transformers.GenerationMixin})
    onnx = ("OnnxConfig", "OnnxConfigWithPast", "OnnxSeq2SeqConfigWithPast", "PatchingSpec")
    searches = ("BeamScorer", "BeamSearchScorer", "ConstrainedBeamSearchScorer")
    constraints = ("Constraint", "DisjunctiveConstraint", "PhrasalConstraint")
    for home, names, remedy in (
        ("onnx", onnx, "export with optimum"),
        ("onnx.utils", ("compute_effective_axis_dimension",), "export with optimum"),
        ("utils.model_parallel_utils", ("assert_device_map", "get_device_map"), "load with device_map="),
        ("generation.beam_search", searches, "call generate(num_beams=...)"),
        ("generation.beam_constraints", constraints, "use prefix_allowed_tokens_fn"),
    ):
        export(patches, home, {name: refusal(name, remedy) for name in names}, home.startswith("generation"))


def decorators(patches: Patches) -> None:
    """`check_model_inputs` collects hidden states and attentions, and `auto_docstring` knows the old parameters."""
    capturing = import_module("transformers.utils.output_capturing")
    generic = import_module("transformers.utils.generic")

    def check_model_inputs(func: Any = None, **options: Any) -> Any:
        if func is None:
            return functools.partial(check_model_inputs, **options)
        return generic.merge_with_config_defaults(capturing.capture_outputs(func, **options))

    names = {"check_model_inputs": check_model_inputs, "OutputRecorder": capturing.OutputRecorder}
    export(patches, "utils.generic", names, replace=True)
    described = import_module("transformers.utils.auto_docstring").ModelArgs
    for name in ("cache_position", "head_mask", "past_key_value", "past_key_values"):
        patches.add(described, name, {"description": "\n    As in transformers 4.57.\n    ", "shape": None})


def moe_output(patches: Patches) -> None:
    """`MoECausalLMOutputWithPast` has its `z_loss`, and its fields in the old order."""
    names = ("loss", "logits", "past_key_values", "hidden_states", "attentions", "z_loss", "aux_loss", "router_logits")
    name = "MoECausalLMOutputWithPast"
    members = {**dict.fromkeys(names), "__annotations__": dict.fromkeys(names, Any), "__module__": __name__}
    output: type = dataclass(type(name, (transformers.utils.ModelOutput,), members))
    export(patches, "modeling_outputs", {name: output}, replace=True)


class _Availability(tuple[bool, None]):
    def __bool__(self) -> bool:
        return self[0]


def package_probe(patches: Patches) -> None:
    """`_is_package_available(name)` is false for a missing package."""

    def probe(original: Any, pkg_name: str, return_version: bool = False) -> Any:
        found = original(pkg_name, return_version)
        return found if return_version else _Availability(found)

    patches.wrap(import_utils, "_is_package_available", probe)


def default_rope(patches: Patches) -> None:
    """`ROPE_INIT_FUNCTIONS["default"]` exists."""
    modeling_rope_utils = import_module("transformers.modeling_rope_utils")
    shipped = modeling_rope_utils.ROPE_INIT_FUNCTIONS

    class Functions(dict[str, Any]):
        """As a real entry, "default" would replace each shipped model's own function."""

        def __missing__(self, kind: str) -> Any:
            return old_layers.default_rope if kind == "default" else shipped[kind]

        def __setitem__(self, kind: str, function: Any) -> None:
            shipped[kind] = function
            super().__setitem__(kind, function)

    patches.set(modeling_rope_utils, "ROPE_INIT_FUNCTIONS", Functions(shipped))
    patches.add(modeling_rope_utils, "_compute_default_rope_parameters", old_layers.default_rope)
