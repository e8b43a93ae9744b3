"""Old code and tiny models for the tests of `install()`."""

import importlib.util
import itertools
import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from scenarios import PAD, VOCAB, differences, randomise

import kvcompat
from kvcompat.downstream import installer

SOURCE = Path(__file__).with_name("old_style_model.py")
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def uninstalled():
    """Each test starts without the shims, even in a run that has them on, and computes no gradients."""
    was_installed = bool(installer._active)
    kvcompat.uninstall()
    logging.disable(logging.WARNING)  # some releases log a malformed deprecation notice, on which pytest raises
    with torch.no_grad():
        yield
    logging.disable(logging.NOTSET)
    kvcompat.uninstall()
    if was_installed:
        kvcompat.install()


def old_code():
    """A fresh import, so that no test sees what another did to the classes."""
    spec = importlib.util.spec_from_file_location(f"relic_{next(_numbers)}", SOURCE)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(cls, **settings):
    return randomise(cls(cls.config_class(**{"pad_token_id": PAD, **settings})))


def relic(kind="TupleModel", **settings):
    return build(getattr(old_code(), kind), **settings)


def reloaded(model, folder, without=(), **options):
    """The model after `from_pretrained`, from a checkpoint as old releases wrote it."""
    from safetensors.torch import save_file

    model.config.save_pretrained(folder)
    weights = {name: weight.data for name, weight in model.named_parameters() if name not in without}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return type(model).from_pretrained(folder, **options)


def with_its_code(folder, kind):
    """Make a saved model's folder one for `trust_remote_code`."""
    shutil.copy(SOURCE, folder / "modeling_relic.py")
    classes = {"AutoConfig": "modeling_relic.RelicConfig", "AutoModelForCausalLM": f"modeling_relic.{kind}"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "auto_map": classes}))


def shipped(family="Llama", **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCAB, "num_key_value_heads": 2, "pad_token_id": PAD, "eos_token_id": VOCAB}
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    return randomise(getattr(transformers, f"{family}ForCausalLM")(config))


def close(got, right):
    torch.testing.assert_close(got, right, atol=1e-3, rtol=0)


def same_as_uncached(scenario_result, uncached_result, steps):
    right = {**uncached_result, "steps": steps, "cache": scenario_result["cache"]}
    assert not differences(scenario_result, right)


def _project(attention, hidden):
    counts = attention.num_heads, attention.num_key_value_heads, attention.num_key_value_heads
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    return (layer(hidden).unflatten(-1, (n, -1)).transpose(1, 2) for layer, n in zip(layers, counts, strict=True))


def _attend(attention, query, key, value, mask):
    key, value = (tensor.repeat_interleave(attention.num_key_value_groups, 1) for tensor in (key, value))
    scores = query @ key.mT / attention.head_dim**0.5
    weights = (scores if mask is None else scores + mask[..., : key.shape[2]]).softmax(-1)
    return attention.o_proj((weights @ value).transpose(1, 2).reshape(len(query), -1, attention.hidden_size))


def object_attention(self, hidden_states, attention_mask=None, position_ids=None, past_key_value=None, use_cache=False):
    """A replacement for a shipped attention's `forward`, by the conventions of 4.40."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    query, key, value = _project(self, hidden_states)
    query, key = apply_rotary_pos_emb(query, key, *self.rotary_emb(value, position_ids))
    if past_key_value is not None:
        key, value = past_key_value.update(key, value, self.layer_idx, {})
    return _attend(self, query, key, value, attention_mask), None, past_key_value


def pair_attention(self, hidden_states, attention_mask=None, position_ids=None, past_key_value=None, use_cache=False):
    """The same by the conventions of 4.33."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    query, key, value = _project(self, hidden_states)
    tables = self.rotary_emb(value, seq_len=int(position_ids.max()) + 1)
    query, key = apply_rotary_pos_emb(query, key, *tables, position_ids)
    if past_key_value is not None:
        key, value = torch.cat([past_key_value[0], key], 2), torch.cat([past_key_value[1], value], 2)
    return _attend(self, query, key, value, attention_mask), None, (key, value) if use_cache else None


def replace_attention(model, forward):
    for layer in model.model.layers:
        layer.self_attn.forward = forward.__get__(layer.self_attn)
    return model
