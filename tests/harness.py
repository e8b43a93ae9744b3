"""Tiny random models, and comparisons with the uncached forward pass. Nothing here downloads."""

from typing import NamedTuple

import pytest
import torch
import transformers

import kvcompat
from kvcompat.adapters.release import within

VOCAB, PAD = 96, 0


def since(release):
    return pytest.mark.skipif(not within(release), reason=f"needs transformers {release}")


def before(release):
    return pytest.mark.skipif(within(release), reason=f"concerns transformers before {release}")


full = since("4.48")


class Target(NamedTuple):
    device: str
    dtype: torch.dtype

    def put(self, model):
        """As `from_pretrained` does, this leaves the rotary frequencies in float32."""
        for weight in model.parameters():
            weight.data = weight.data.to(self.dtype)
        return model.to(self.device)


def decoder(family="Llama", **changes):
    """Two layers, and four heads of width 8 on two key-value heads. Large weights make a cache's faults show."""
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this release has no {family}")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {**sizes, "vocab_size": VOCAB, "intermediate_size": 48, "max_position_embeddings": 1024}
    settings |= {
        "initializer_range": 0.3,
        "pad_token_id": PAD,
        "bos_token_id": 1,
        "eos_token_id": VOCAB if within("4.44") else None,
    }
    config = getattr(transformers, f"{family}Config")(**{**settings, **changes})
    torch.manual_seed(0)
    choice = {name: changes[name] for name in ["attn_implementation"] if name in changes}
    return transformers.AutoModelForCausalLM.from_config(config, **choice).eval()


def attached(family="Llama", **changes):
    return kvcompat.attach(decoder(family, **changes))


def linear_hybrid():
    """A linear-attention layer, then a full one."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    return decoder(
        "Qwen3Next",
        layer_types=["linear_attention", "full_attention"],
        head_dim=8,
        linear_value_head_dim=8,
        shared_expert_intermediate_size=8,
        **heads,
        **experts,
    )


def whisper():
    """Its encoder takes (rows, 8, 20) and gives 10 positions."""
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in _STACK.items()}
    tokens = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    tokens |= {"begin_suppress_tokens": None, "vocab_size": VOCAB}
    positions = {"max_source_positions": 10, "max_target_positions": 32}
    config = transformers.WhisperConfig(d_model=32, num_mel_bins=8, init_std=0.3, **sizes, **tokens, **positions)
    torch.manual_seed(0)
    return transformers.WhisperForConditionalGeneration(config).eval()


_STACK = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCAB, decoder_start_token_id=1, eos_token_id=2, **sizes)
    torch.manual_seed(0)
    return transformers.T5ForConditionalGeneration(config).eval()


def tokens(length, rows=1, seed=1):
    return torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def left_padded(*rows):
    width = max(row.shape[1] for row in rows)
    return torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0), value=PAD) for row in rows])


def uncached(model, inputs, **options):
    return model(inputs, use_cache=False, **options).logits


def step(model, inputs, cache, **options):
    return model(inputs, past_key_values=cache, use_cache=True, **options).logits


def filled(model, ids, cache, **options):
    step(model, ids, cache, **options)
    return cache


def generate(model, ids, cache=None, new=5, **options):
    options = {"attention_mask": (ids != PAD).long(), "do_sample": False, **options}
    if cache is not None:
        options["past_key_values"] = cache
    torch.manual_seed(0)
    return model.generate(ids, max_new_tokens=new, return_dict_in_generate=True, output_scores=True, **options)


def close(got, right, tolerance=1e-3):
    torch.testing.assert_close(got.float(), right.float(), atol=tolerance, rtol=0)


def same(got, right):
    assert got.sequences.tolist() == right.sequences.tolist()
    close(torch.stack(got.scores), torch.stack(right.scores))


def generates_right(model, ids, cache, reference=None, **options):
    # On these releases `generate` without a cache is wrong for padded rows, so transformers' own cache is the judge.
    right = generate(reference or model, ids, use_cache=within("4.39", "4.41"), **options)
    same(generate(model, ids, cache, **options), right)
    return right.sequences


COUNTED = {}
"""For the id of an embedding's weight, the lists of `count_tokens`. conftest.py fills them, and empties this."""


def count_tokens(model):
    """A list that gets the number of tokens, over all rows, of each forward pass. A hook would switch reuse off."""
    weight, fed = model.get_input_embeddings().weight, []
    COUNTED.setdefault(id(weight), (weight, []))[1].append(fed)
    return fed


class Interrupt(torch.overrides.TorchFunctionMode):
    """Raises KeyboardInterrupt in place of that call of torch, counted from 1."""

    def __init__(self, call):
        super().__init__()
        self.remaining = call

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.remaining -= 1
        if self.remaining == 0:
            raise KeyboardInterrupt
        return func(*args, **(kwargs or {}))


def static(model, length=32, rows=4):
    return kvcompat.StaticCache(config=model.config, max_batch_size=rows, max_cache_len=length)


def pair(length, rows=1, heads=2, width=4):
    return torch.randn(rows, heads, length, width), torch.randn(rows, heads, length, width)


CACHES = {
    "dynamic": lambda model: kvcompat.DynamicCache(),
    "configured": lambda model: kvcompat.DynamicCache(config=model.config),
    "repeat": lambda model: kvcompat.DynamicCacheWithRepeat(config=model.config),
    "offloaded": lambda model: kvcompat.OffloadedCache(),
    "static": static,
    "rolling": lambda model: kvcompat.attach(model) and kvcompat.RollingCache(window=10, sinks=2),
    "sink": lambda model: kvcompat.attach(model) and kvcompat.SinkCache(10, 2),
    "quantized": lambda model: kvcompat.QuantizedCache(8, 4, 4, config=model.config),
    "keep": lambda model: kvcompat.CompressedCache(model, keep=0.5),
    "budget": lambda model: kvcompat.CompressedCache(model, "h2o", budget=8),
    "keep-bits": lambda model: kvcompat.CompressedCache(model, "keydiff", keep=0.5, bits=8),
}
"""A new cache joins the conformance suite, and the tests of copying and saving, with one line here."""

every_cache = pytest.mark.parametrize(
    "make",
    [pytest.param(make, id=name, marks=() if index < 4 else full) for index, (name, make) in enumerate(CACHES.items())],
)
