"""Gives a shipped attention module the attributes that it had up to 4.47."""

import sys
from typing import Any

import torch

from kvcompat.torch_private import children

_FROM_CONFIG = {
    "hidden_size": "hidden_size",
    "max_position_embeddings": "max_position_embeddings",
    "num_attention_heads": "num_attention_heads",
    "num_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "pretraining_tp": "pretraining_tp",
}


def old_attribute(attention: Any, name: str) -> Any:
    """`__getattr__` for an attention class. Nothing here enters the state dict."""
    config = attention.__dict__.get("config")
    if name in _FROM_CONFIG and hasattr(config, _FROM_CONFIG[name]):
        return getattr(config, _FROM_CONFIG[name])
    if name == "_flash_attn_uses_top_left_mask":
        return False
    if name == "rope_theta" and config is not None:
        return (getattr(config, "rope_parameters", None) or vars(config))["rope_theta"]
    if name == "rotary_emb" and config is not None and name not in children(attention):
        if "_own_rotary" not in vars(attention):
            shipped = next(c for c in reversed(type(attention).__mro__) if c.__module__.startswith("transformers."))
            rotary = getattr(sys.modules[shipped.__module__], shipped.__name__.replace("Attention", "RotaryEmbedding"))
            with torch.device("cpu"):
                vars(attention)["_own_rotary"] = rotary(config=config)
        device = next(attention.parameters()).device
        return attention._own_rotary if device.type == "meta" else attention._own_rotary.to(device)
    return torch.nn.Module.__getattr__(attention, name)


def sliding_window(config: Any) -> int | None:
    return getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None


def causal_mask(mask: Any, new: torch.Tensor, seen: int, window: int | None = None) -> torch.Tensor:
    """The additive (rows, 1, new tokens, all tokens) mask, from a padding mask, a boolean one or None."""
    if mask is None or mask.ndim == 2:
        total = seen + new.shape[1] if mask is None else mask.shape[1]
        age = torch.arange(seen, seen + new.shape[1], device=new.device)[:, None] - torch.arange(
            total, device=new.device
        )
        visible = ((age >= 0) & (age < (window or sys.maxsize))).expand(len(new), 1, -1, -1)
        mask = visible if mask is None else visible & mask[:, None, None].bool()
    if mask.dtype != torch.bool:
        return torch.as_tensor(mask)
    return new.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(new.dtype).min)


def flash_forward(
    attention: Any,
    query_states: torch.Tensor,
    key_states: torch.Tensor,
    value_states: torch.Tensor,
    attention_mask: torch.Tensor | None,
    query_length: int,
    dropout: float = 0.0,
    softmax_scale: float | None = None,
    use_sliding_windows: bool = False,
) -> torch.Tensor:
    """The method as it was up to 4.42. Tensors are (rows, tokens, heads, head_dim), and the mask hides padding."""
    held = key_states.shape[1]
    window = attention.config.sliding_window + 1 if use_sliding_windows else None  # it left the current token out
    mask = None
    if attention_mask is not None or window or 1 < query_length < held:
        padding = None if attention_mask is None else attention_mask[:, -held:]
        mask = causal_mask(padding, query_states, held - query_length, window)
    return torch.nn.functional.scaled_dot_product_attention(
        query_states.transpose(1, 2),
        key_states.transpose(1, 2),
        value_states.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None and query_length > 1,
        scale=softmax_scale,
        enable_gqa=query_states.shape[2] != key_states.shape[2],
    ).transpose(1, 2)
