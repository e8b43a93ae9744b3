"""Where the installed release's models keep their parts, and how its `generate` is told what to do."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvcompat.adapters import release, upstream
from kvcompat.adapters.inputs import signature_of
from kvcompat.adapters.upstream import Config, Inputs, Model, StockCache

CACHE_MAKER = "_prepare_cache_for_generation"
"""The method by which `generate` puts a new cache into the dict that is its second argument."""
STATIC_IMPLEMENTATIONS = ("static", "offloaded_static", "sliding_window", "hybrid", "hybrid_chunked")
STATIC_IMPLEMENTATIONS += ("offloaded_hybrid", "offloaded_hybrid_chunked")  # type: ignore[assignment]


def is_pretrained_model(module: object) -> bool:
    return isinstance(module, PreTrainedModel)


def pretrained_models(root: nn.Module) -> list[Model]:
    return [module for module in root.modules() if isinstance(module, PreTrainedModel)]


def generate_keyword(forward_keyword: str | None) -> str:
    return upstream.KEYWORD if upstream.KEYWORD == "cache" else forward_keyword or upstream.KEYWORD


def generation_setting(model: Model, options: Inputs, name: str) -> Any:
    """The value that `generate` will use, given its keyword arguments."""
    configs = options.get("generation_config"), getattr(model, "generation_config", None)
    found = options.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in found if value is not None), None)


def resumes(with_drafts: bool, in_chunks: bool) -> bool:
    """Whether `generate`, in that mode, feeds only the part of the prompt that the cache lacks."""
    return not (with_drafts and release.within("5.2")) and not (in_chunks and release.within(before="5.27"))


def prebuilds_masks(cache: StockCache) -> bool:
    """Whether `generate` makes the step's mask of four axes, out of the padding mask, as it does for a static cache."""
    return bool(cache.is_compileable if upstream.ASKS_MASK_SIZES else isinstance(cache, upstream.StaticCache))


def decoder_modules(model: Model) -> list[nn.Module]:
    """The modules of a model, but for those of the parts that take no cache, such as a vision tower."""
    takes_none = [each for each in pretrained_models(model)[1:] if signature_of(type(each).forward).keyword is None]
    apart = {id(module) for each in takes_none if len(pretrained_models(each)) == 1 for module in each.modules()}
    return [module for module in model.modules() if id(module) not in apart]


def cache_left_to_forward(model: Model, generation_config: Config) -> StockCache:
    """5.0's `generate` makes no default cache: the first forward pass would make this one."""
    left = release.within("5.0", "5.1") and generation_config.cache_implementation is None
    return upstream.DynamicCache(config=model.config) if left and model._supports_default_dynamic_cache() else None


def implementation(config: Config) -> str:
    return config._attn_implementation or "eager"


def checkpointed_layers(root: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules that have gradient checkpointing switched on, and the layers that it applies to."""
    flagged = [module for module in root.modules() if module.training and vars(module).get("gradient_checkpointing")]
    kind = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    layers = [module for module in flagged if isinstance(module, kind)]
    if not layers:  # up to 4.52 the model checkpoints each item of its list of layers
        lists = (child for module in flagged for child in module.children() if isinstance(child, nn.ModuleList))
        layers = [layer for each in lists for layer in each]
    return flagged, layers


def readable_parts(module: nn.Module, name: str, tensor: Tensor) -> list[Tensor] | None:
    """The plain tensors that hold a weight, which may be sharded, quantised or offloaded; None if there are none."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_meta:  # accelerate loads it for each forward pass
        hook = vars(module).get("_hf_hook")
        maps = [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "weights_map", None) is not None]
        return [maps[0].weights_map[name]] if maps else None
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [readable_parts(module, name, getattr(tensor, each)) for each in tensor.__tensor_flatten__()[0]]
        return None if None in parts else [each for part in parts for each in part or ()]
    if tensor.layout != torch.strided or tensor.is_quantized:
        return None
    scales = getattr(getattr(tensor, "quant_state", None), "absmax", getattr(tensor, "SCB", None))  # bitsandbytes
    return [tensor.data] if scales is None else [tensor.data, scales]


def output_layer(model: Model) -> nn.Module | None:
    try:
        layer: nn.Module | None = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return layer


def position_offsets(root: nn.Module) -> list[Any]:
    """The modules that keep in `rope_deltas`, and so outside any cache, how far images have shifted the positions."""
    return [module for module in root.modules() if "rope_deltas" in vars(module)]


def token_embeddings(model: Model) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def counts_tokens(cache: StockCache) -> bool:
    """A cache of linear-attention layers alone does not, on most releases."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    idle = upstream.LinearLayer, upstream.DummyLayer
    return not layers or any(isinstance(each, upstream.AttentionLayer) or not isinstance(each, idle) for each in layers)
