"""What `kvcompat bench` needs of transformers: models with random weights, and its other ways to generate."""

from itertools import pairwise

import torch
import transformers
from torch import Tensor, nn
from transformers import modeling_utils

from kvcompat.adapters import release
from kvcompat.adapters.inputs import CACHE_NAMES
from kvcompat.adapters.upstream import Inputs, Model, Output

ALL_ATTENTION_FUNCTIONS: Inputs = getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {})
"""From 4.48. `attach` knows a module that uses the attention interface by this global name."""
_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500_000.0}
SHAPES: dict[str, Inputs] = {
    "8b": {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "1b": {
        **_LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "tiny": {**_LLAMA_3, "vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2},
}
"""The sizes of Llama-3.1-8B and Llama-3.2-1B, and some for a trial run."""


def random_llama(sizes: Inputs, dtype: torch.dtype, device: torch.device) -> Model:
    config = transformers.LlamaConfig(max_position_embeddings=2**24, **sizes)
    precision = {"dtype" if release.within("4.56") else "torch_dtype": dtype}
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", **precision).eval()


class AttentionAlone(nn.Module):
    """A decoder layer that only updates the cache and attends, with the same query, key and value in every step."""

    is_causal = True

    def __init__(self, attention: Model, like: Tensor) -> None:
        super().__init__()
        self.config, self.layer_idx, self.scaling = attention.config, attention.layer_idx, attention.scaling
        self.num_key_value_groups, self.attention_type = attention.num_key_value_groups, "full_attention"
        heads = self.config.num_attention_heads, *[self.config.num_key_value_heads] * 2
        self.states = [like.new_empty(1, each, 1, attention.head_dim).normal_() for each in heads]
        self.returns_tuple = not release.within("4.54")

    def forward(self, hidden: Tensor, attention_mask: object = None, **named: Output) -> Output:
        rows, tokens, width = hidden.shape
        query, keys, values = [each.expand(rows, -1, tokens, -1) for each in self.states]
        cache = [named[name] for name in (*CACHE_NAMES, "past_key_value") if name in named][0]  # noqa: RUF015
        options = {name: named[name] for name in ["cache_position"] if name in named}
        keys, values = cache.update(keys, values, self.layer_idx, options)
        attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        output = attend(self, query, keys, values, attention_mask, dropout=0.0, scaling=self.scaling)[0]
        hidden = hidden + output[..., :width, 0]
        return (hidden,) if self.returns_tuple else hidden


def attention_alone(layers: int, heads: int, keys: Tensor) -> Model:
    """A model whose step is the cache and attention, over keys like these, and next to nothing else."""
    sizes = {"vocab_size": 32, "hidden_size": heads, "intermediate_size": 1, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": keys.shape[1], "head_dim": keys.shape[3]}
    model = random_llama(sizes, keys.dtype, keys.device)
    model.model.layers = nn.ModuleList(AttentionAlone(layer.self_attn, keys) for layer in model.model.layers)
    return model.eval()


def can_compile() -> bool:
    """Whether `generate` can be told to compile its steps, or not to, on any device."""
    return hasattr(getattr(transformers, "CompileConfig", None), "_compile_all_devices")


def compile_options(compiled: bool) -> Inputs:
    """For `generate`, which on a GPU compiles by itself when the cache is static."""
    if not compiled:
        return {"disable_compile": True} if hasattr(transformers.GenerationConfig(), "disable_compile") else {}
    config = transformers.CompileConfig()
    config._compile_all_devices = True
    return {"compile_config": config}


def batch_steps(model: Model, prompts: list[list[int]], new: int) -> list[float]:
    """Run `generate_batch`. Returns the seconds of each decoding step of the request that began last."""
    settings = transformers.ContinuousBatchingConfig()
    settings.auto_switch_to_flash = False  # it may download a kernel
    layers = model.config.num_hidden_layers
    settings.num_blocks = sum((len(each) + new) // settings.page_size + 2 for each in prompts) + layers
    config = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(prompts, config, continuous_batching_config=settings, record_timestamps=True)
    stamps = [each.timestamps for each in results.values() if not each.error]
    if len(stamps) < len(prompts):
        raise RuntimeError(next((each.error for each in results.values() if each.error), "a request got no answer"))
    return [after - before for before, after in pairwise(max(stamps))]
