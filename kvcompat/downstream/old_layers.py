"""Small functions that transformers has removed and old models call."""

from collections.abc import Iterable
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


def find_pruneable_heads_and_indices(
    heads: Iterable[int], n_heads: int, head_size: int, already_pruned_heads: set[int]
) -> tuple[set[int], Tensor]:
    """The heads that are still to go, and the channels that stay."""
    going = set(heads) - already_pruned_heads
    present = [head for head in range(n_heads + len(already_pruned_heads)) if head not in already_pruned_heads]
    stays = torch.tensor([head not in going for head in present])
    return going, stays.repeat_interleave(head_size).nonzero()[:, 0]


def prune_conv1d_layer(layer: Any, index: Tensor, dim: int = 1) -> Any:
    index = index.to(layer.weight.device)
    weight = layer.weight.detach().index_select(dim, index)
    pruned = type(layer)(weight.shape[1], weight.shape[0])
    pruned.weight = torch.nn.Parameter(weight)
    pruned.bias = torch.nn.Parameter(layer.bias.detach()[index if dim == 1 else slice(None)].clone())
    return pruned


def sequence_summary(config: Any) -> Any:
    """The class lives on, with the same weights, in the models that used it."""
    return import_module("transformers.models.gpt2.modeling_gpt2").GPT2SequenceSummary(config)


def default_rope(config: Any = None, device: Any = None, seq_len: Any = None, **given: Any) -> tuple[Tensor, float]:
    """Unscaled rotary frequencies, and the factor for their cosines and sines."""
    if config is not None:
        rope = getattr(config, "rope_parameters", None) or {"rope_theta": config.rope_theta}
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        given = {"base": rope["rope_theta"], "dim": int(head_dim * rope.get("partial_rotary_factor", 1.0))}
    return 1.0 / given["base"] ** (torch.arange(0, given["dim"], 2, device=device).float() / given["dim"]), 1.0


def no_init_weights(_enable: bool = True) -> Any:
    """A context in which new modules leave their weights unwritten."""
    home = "initialization" if find_spec("transformers.initialization") else "modeling_utils"
    return import_module(f"transformers.{home}").no_init_weights() if _enable else nullcontext()
