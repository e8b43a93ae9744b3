"""Plain torch in place of the GPU kernels that MInference needs. Both sides of a comparison use it."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock, patch

import torch

_GPU_ONLY = (
    "triton",
    "triton.language",
    "tilelang",
    "tilelang.language",
    "tilelang.autotuner",
    "flash_attn",
    "minference.cuda",
)


def attention(query, key, value, mask, query_length, **_):
    """Tensors are (rows, tokens, heads, head_dim), as in flash attention."""
    assert mask is None or mask.ndim == 2, "flash attention takes a padding mask or none"
    visible = torch.ones(query_length, key.shape[1], dtype=torch.bool).tril(key.shape[1] - query_length)
    heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=visible).transpose(1, 2)


def quantise(data, group_size, bits):
    groups = data.unflatten(-1, (-1, group_size))
    low = groups.amin(-1)
    scale = (groups.amax(-1) - low) / (2**bits - 1)
    return ((groups - low[..., None]) / scale[..., None]).round().flatten(-2), scale, low


def quantised_matmul(group_size, left, codes, scale, low, bits):
    right = codes.unflatten(-1, (-1, group_size)) * scale[..., None] + low[..., None]
    return left.float() @ right.flatten(-2)


def with_head_count(update):
    """MInference asks the keys for `.size(1)`, which fails for KIVI's tuples on every release. This answers it."""

    def wrapper(cache, keys, values, layer_idx, cache_kwargs):
        packed = type("Packed", (tuple,), {"size": lambda _, dim: cache_kwargs["query_states"].size(dim)})
        results = update(cache, keys, values, layer_idx, cache_kwargs)
        return tuple(packed(result) if isinstance(result, tuple) else result for result in results)

    return wrapper


def import_minference():
    if "minference" not in sys.modules:
        importlib.import_module("transformers.models.glm.modeling_glm")  # before torch and transformers can see a fake
        importlib.import_module("transformers.models.qwen2.modeling_qwen2")
        for name in _GPU_ONLY:
            sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __all__=[])
        arange = torch.arange
        with patch("torch.arange", lambda *args, device=None, **kwargs: arange(*args, **kwargs)):  # asks for "cuda"
            importlib.import_module("minference")
        for name in _GPU_ONLY:
            del sys.modules[name]
        modules = sys.modules["minference"].modules
        modules.forward._flash_attention_forward = attention
        modules.kivi.triton_quantize_and_pack_along_last_dim = quantise
        modules.kivi.cuda_bmm_fA_qB_outer = quantised_matmul
        modules.kivi.KiviCache.update = with_head_count(modules.kivi.KiviCache.update)
    return sys.modules["minference"]
