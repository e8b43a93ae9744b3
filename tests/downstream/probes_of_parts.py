"""For each shim of helpers, masks and attention, old code that needs it. A probe has its shim's name."""

import itertools
import types

import pytest
import scenarios
import torch
import transformers
from relics import close, object_attention, old_code, replace_attention, same_as_uncached, shipped
from scenarios import tokens
from transformers.models.llama import modeling_llama as llama

import kvcompat


def helpers(folder):
    from transformers.generation.utils import GreedySearchOutput  # noqa: F401
    from transformers.modeling_utils import SequenceSummary, find_pruneable_heads_and_indices
    from transformers.utils import LossKwargs, is_flash_attn_available, is_torch_tpu_available  # noqa: F401

    heads, kept = find_pruneable_heads_and_indices([0, 2], 3, 2, {0})
    assert (heads, kept.tolist()) == ({2}, [0, 1, 4, 5])
    assert SequenceSummary(transformers.GPT2Config(n_embd=4, num_labels=3))(torch.ones(2, 5, 4)).shape == (2, 3)


def modules(folder):
    from transformers.deepspeed import is_deepspeed_zero3_enabled
    from transformers.generation_utils import GenerationMixin
    from transformers.onnx import OnnxConfigWithPast

    assert not is_deepspeed_zero3_enabled()
    assert GenerationMixin is transformers.GenerationMixin
    if OnnxConfigWithPast.__module__.startswith("kvcompat"):
        with pytest.raises(kvcompat.CacheError, match="optimum"):
            OnnxConfigWithPast(None)


def package_probe(folder):
    from transformers.utils.import_utils import _is_package_available

    assert _is_package_available("torch")
    assert not _is_package_available("no_such_package")


def decorators(folder):
    from transformers.utils.generic import check_model_inputs

    class Recording(llama.LlamaModel):
        _can_record_outputs = {"hidden_states": llama.LlamaMLP}  # noqa: RUF012

        @check_model_inputs()
        def forward(self, input_ids, **kwargs):
            hidden = self.layers[0].mlp(self.embed_tokens(input_ids))
            return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=hidden)

    assert len(Recording(shipped().config)(tokens(3), output_hidden_states=True).hidden_states) == 2


def moe_output(folder):
    output = transformers.modeling_outputs.MoECausalLMOutputWithPast(logits=1, past_key_values=2, z_loss=3, aux_loss=4)
    assert (output.to_tuple(), output.past_key_values) == ((1, 2, 3, 4), 2)


def default_rope(folder):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    model = shipped()
    close(ROPE_INIT_FUNCTIONS["default"](model.config, "cpu")[0], model.model.rotary_emb.inv_freq)


def window_width(folder):
    from transformers.modeling_attn_mask_utils import _prepare_4d_causal_attention_mask

    def visible(self):
        mask = _prepare_4d_causal_attention_mask(None, (1, 6), torch.ones(1, 6, 2), 0, sliding_window=3)
        return int((mask[0, 0, -1] == 0).sum())

    for saved_by, width in (("4.34.0.dev0", 3), ("4.40.2", 4)):
        config = old_code().RelicConfig(sliding_window=3, transformers_version=saved_by)
        config.save_pretrained(folder)
        for each in (config, type(config).from_pretrained(folder)):
            assert visible(types.SimpleNamespace(config=each)) == width


def unmasked_padding(folder):
    from transformers.modeling_attn_mask_utils import AttentionMaskConverter

    padding = torch.tensor([[0, 1], [1, 1]])
    mask = torch.ones(2, 1, 2, 2).tril().bool() & padding[:, None, None].bool()
    mask = AttentionMaskConverter._unmask_unattended(mask, padding, unmasked_value=True)
    assert mask[:, 0].int().tolist() == [[[1, 1], [0, 1]], [[1, 0], [1, 1]]]


def wide_masks(folder):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attention, (query, pair) = shipped().model.layers[0].self_attn, torch.randn(1, 6, 3, 8).split([4, 2], 1)
    for attend in (ALL_ATTENTION_FUNCTIONS["sdpa"], llama.eager_attention_forward):
        wide, exact = (attend(attention, query, pair, pair, torch.zeros(1, 1, 3, n), scaling=1.0)[0] for n in (4, 3))
        close(wide, exact)


def mask_builders(folder):
    from transformers.masking_utils import create_causal_mask

    config, embeds = shipped(attn_implementation="eager").config, torch.ones(1, 3, 2)
    by_name = create_causal_mask(
        config=config, input_embeds=embeds, attention_mask=None, cache_position=torch.arange(3), past_key_values=None
    )
    assert torch.equal(by_name[0, 0] == 0, torch.ones(3, 3).tril().bool())
    assert torch.equal(create_causal_mask(config, embeds, None, torch.arange(3), None), by_name)


def old_signatures(folder):
    query, positions = torch.randn(1, 2, 3, 8), torch.tensor([[4, 6, 8]])
    plain = llama.LlamaRotaryEmbedding(8, max_position_embeddings=32, base=100)
    scaled = llama.LlamaLinearScalingRotaryEmbedding(8, base=100, scaling_factor=2.0)
    close(plain.inv_freq, 100 ** -(torch.arange(4) / 4))
    got = llama.apply_rotary_pos_emb(query, query, *scaled(query, seq_len=9), positions)
    close(got, llama.apply_rotary_pos_emb(query, query, *plain(query, positions // 2)))


def attention_classes(folder):
    attention = shipped(attn_implementation="sdpa").model.layers[0].self_attn
    assert isinstance(attention, llama.LlamaSdpaAttention)
    assert not isinstance(attention, llama.LLAMA_ATTENTION_CLASSES["flash_attention_2"])
    assert (attention.num_heads, attention.hidden_size, attention.rope_theta) == (4, 32, 10000)


def module_names(folder):
    from transformers.models.llama.modeling_llama import _prepare_4d_causal_attention_mask, math

    assert _prepare_4d_causal_attention_mask(None, (1, 2), torch.ones(1, 2, 2), 0).shape == (1, 1, 2, 2)
    assert math.sqrt(4) == 2
    assert not hasattr(llama, "no_such_name")


def mask_method(folder):
    mask = shipped().model._update_causal_mask(torch.tensor([[0, 1, 1]]), torch.ones(1, 2, 4), torch.tensor([1, 2]))
    assert (mask == 0).tolist() == [[[[False, True, False], [False, True, True]]]]


def old_callers(folder):
    model, ids = shipped(), tokens(6)
    right = model.model(ids).last_hidden_state[:, 5:]
    for past in ([None, None], [transformers.DynamicCache()] * 2):
        for part in (slice(0, 5), slice(5, 6)):
            hidden, positions = model.model.embed_tokens(ids[:, part]), torch.arange(6)[None, part]
            mask = torch.full((1, 1, 6, 6), -1e9).triu(1)[:, :, part, : part.stop]
            for index, layer in enumerate(model.model.layers):
                hidden, past[index] = layer(hidden, mask, positions, past_key_value=past[index], use_cache=True)
        close(model.model.norm(hidden), right)
    _, _, (keys, _) = model.model.layers[0].self_attn(hidden, position_ids=positions, use_cache=True)
    assert keys.shape == (1, 2, 1, 8)


def replaced_forwards(folder):
    model = replace_attention(shipped(attn_implementation="sdpa"), object_attention)
    same_as_uncached(scenarios.greedy(model), scenarios.uncached(shipped()), [9, 1, 1, 1, 1])


def flash_method(folder):
    model, (rows, held, new) = shipped("Mistral", sliding_window=3), (2, 7, 2)
    query, key, value = torch.randn(rows, new, 4, 8), *torch.randn(2, rows, held, 2, 8)
    padding = torch.ones(rows, held + 5, dtype=torch.long)  # it still counts five evicted tokens
    padding[0, :9] = 0
    for mask, slides in ((None, False), (None, True), (padding, False), (padding, True)):
        attend = model.model.layers[0].self_attn._flash_attention_forward
        got = attend(query, key, value, mask, new, use_sliding_windows=slides)
        for row, token in itertools.product(range(rows), range(new)):
            last = held - new + token
            seen = slice(max(last - 3 if slides else 0, 4 if mask is not None and row == 0 else 0), last + 1)
            keys, values = (each[row, seen].repeat_interleave(2, 1).transpose(0, 1) for each in (key, value))
            close(got[row, token], ((query[row, token, :, None] @ keys.mT / 8**0.5).softmax(-1) @ values)[:, 0])


def hook_keywords(folder):
    model, cache, seen = shipped("Qwen3"), transformers.DynamicCache(), []

    def look(module, args, kwargs, *output):
        assert kwargs["past_key_value"] is kwargs["past_key_values"] is cache
        seen.append(kwargs["cache_position"].tolist())

    def evict(module, args, kwargs, output):
        layer = kwargs["past_key_value"].layers[module.layer_idx]
        layer.keys, layer.values = layer.keys[:, :, -3:], layer.values[:, :, -3:]

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(evict, with_kwargs=True)
    model.model.layers[1].self_attn.register_forward_pre_hook(look, with_kwargs=True)
    model.model.layers[1].self_attn.register_forward_hook(look, with_kwargs=True)
    model(tokens(5), past_key_values=cache)
    model(tokens(1), past_key_values=cache)
    assert seen == [[0, 1, 2, 3, 4]] * 2 + [[3]] * 2
