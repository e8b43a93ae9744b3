"""How the installed release's models name their arguments, choose their attention, and generate."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, modeling_utils

from kvcompat.adapters import release, upstream

CACHE_NAMES = ("past_key_values", "cache", "cache_params")
LAST_LOGITS = ("logits_to_keep", "num_logits_to_keep")
CACHE_MAKER = "_prepare_cache_for_generation"
"""The method by which `generate` puts a new cache into the dict that is its second argument."""
RESUMES_CHUNKED_PREFILL = release.within("5.27")
RESUMES_ASSISTED = release.within(before="5.2")
"""Where these are False, that mode of `generate` feeds the whole prompt whatever the cache holds."""

# Arguments of the attention interface that change the result, and that only the model's own attention applies.
_BEYOND_SDPA = frozenset({"softcap", "s_aux", "head_mask", "position_bias", "output_attentions"})
_PLAIN_SDPA = frozenset({"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal"})


def pretrained_models(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, PreTrainedModel)]


def cache_keyword(parameters: Any) -> str | None:
    named = [name for name in (upstream.KEYWORD, *CACHE_NAMES) if name in parameters]
    open_ended = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    return named[0] if named else upstream.KEYWORD if open_ended else None


def generate_keyword(forward_keyword: str | None) -> str:
    return upstream.KEYWORD if upstream.KEYWORD == "cache" else forward_keyword or upstream.KEYWORD


def cache_left_to_forward(model: Any, generation_config: Any) -> Any:
    """5.0's `generate` makes no default cache: the first forward pass would make this one."""
    left = release.within("5.0", "5.1") and generation_config.cache_implementation is None
    return upstream.DynamicCache(config=model.config) if left and model._supports_default_dynamic_cache() else None


def register_attention(name: str, function: Callable[..., Any]) -> None:
    functions = modeling_utils.ALL_ATTENTION_FUNCTIONS
    if hasattr(functions, "register"):  # reaches the models that keep a table of their own
        functions.register(name, function)
    else:
        functions[name] = function


@cache
def _forward_of(kind: Any) -> Any:
    return inspect.unwrap(kind.forward)


def uses_attention_interface(module: Any) -> bool:
    code = getattr(_forward_of(module.__class__), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "config" in vars(module)


def own_attention(module: Any, implementation: str) -> Any:
    """The function that this attention module calls when nothing is attached."""
    forward = _forward_of(module.__class__)
    if implementation != "eager":
        return forward.__globals__["ALL_ATTENTION_FUNCTIONS"][implementation]
    return forward.__globals__[next(name for name in forward.__code__.co_names if "eager_attention" in name)]


@cache
def extras_of(function: Callable[..., Any]) -> frozenset[str] | None:
    """The arguments that make `function` more than plain attention; None if it is not transformers' SDPA at all."""
    if getattr(function, "__module__", None) != "transformers.integrations.sdpa_attention":
        return None
    return _BEYOND_SDPA | (frozenset(inspect.signature(function).parameters) - _PLAIN_SDPA)


def checkpointed_layers(root: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules that have gradient checkpointing switched on, and the layers that it applies to."""
    flagged = [module for module in root.modules() if module.training and vars(module).get("gradient_checkpointing")]
    kind = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    layers = [module for module in flagged if isinstance(module, kind)]
    if not layers:  # up to 4.52 the model checkpoints each item of its list of layers
        lists = (child for module in flagged for child in module.children() if isinstance(child, nn.ModuleList))
        layers = [layer for each in lists for layer in each]
    return flagged, layers


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This process's part of a weight under tensor parallelism."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def position_offsets(root: nn.Module) -> list[Any]:
    """The modules that keep in `rope_deltas`, and so outside any cache, how far images have shifted the positions."""
    return [module for module in root.modules() if "rope_deltas" in vars(module)]


def token_embeddings(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def counts_tokens(cache: Any) -> bool:
    """A cache of linear-attention layers alone does not, on most releases."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    idle = upstream.LinearLayer, upstream.DummyLayer
    return not layers or any(isinstance(each, upstream.AttentionLayer) or not isinstance(each, idle) for each in layers)
