"""A small decoder in the style of 2023: tuple caches, tables computed in `__init__`, tying by method.

It is imported afresh for each test, and it is also the code of the model folder that the tests load.
"""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class RelicConfig(PretrainedConfig):
    model_type = "relic"

    def __init__(self, vocab_size=96, width=32, depth=2, rope_theta=100.0, rope_scaling=None, **kwargs):
        self.vocab_size, self.width, self.depth = vocab_size, width, depth
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        super().__init__(**kwargs)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def project(self, hidden):
        return self.mix(hidden).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)

    def attend(self, hidden, query, key, value, mask):
        new, total = query.shape[2], key.shape[2]
        visible = torch.ones(new, total, dtype=torch.bool).tril(total - new) & mask[:, None, None].bool()
        weights = (query @ key.mT / 3).masked_fill(~visible, -1e4).softmax(-1)
        return hidden + self.out((weights @ value).transpose(1, 2).flatten(2)).tanh()

    def forward(self, hidden, mask, pair):
        query, key, value = self.project(hidden)
        if pair is not None:
            key, value = torch.cat([pair[0], key], 2), torch.cat([pair[1], value], 2)
        return self.attend(hidden, query, key, value, mask), (key, value)


class RelicBase(PreTrainedModel):
    config_class = RelicConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width, config.pad_token_id)
        self.blocks = nn.ModuleList(Block(config.width) for _ in range(config.depth))
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        stretch = 1.0 if config.rope_scaling is None else config.rope_scaling["factor"]
        speeds = config.rope_theta ** -torch.linspace(0, 1, config.width) / stretch
        self.register_buffer("table", (torch.arange(64)[:, None] * speeds).sin(), persistent=False)
        self.gain = torch.full((config.width,), 1.5)  # not even a buffer

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(std=0.3)
        if isinstance(module, Block):
            module.out.weight.data.normal_(std=0.2)

    def get_input_embeddings(self):
        return self.embed_tokens

    def embed(self, input_ids, inputs_embeds, attention_mask, position_ids, seen):
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        total = seen + hidden.shape[1]
        positions = torch.arange(seen, total)[None] if position_ids is None else position_ids
        mask = torch.ones(len(hidden), total) if attention_mask is None else attention_mask
        return hidden + (self.table[positions] * self.gain).to(hidden.dtype), mask


class TupleModel(RelicBase):
    _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.post_init()

    def get_output_embeddings(self):
        return self.lm_head

    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        inputs_embeds=None,
        use_cache=True,
        output_attentions=None,
        output_hidden_states=None,
        return_dict=None,
    ):
        seen = 0 if past_key_values is None else past_key_values[0][0].shape[2]
        hidden, mask = self.embed(input_ids, inputs_embeds, attention_mask, position_ids, seen)
        pairs = ()
        for block, pair in zip(self.blocks, past_key_values or [None] * len(self.blocks), strict=True):
            hidden, pair = block(hidden, mask, pair)
            pairs += (pair,)
        return CausalLMOutputWithPast(logits=self.lm_head(hidden), past_key_values=pairs if use_cache else None)

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, inputs_embeds=None, **kwargs):
        mask, positions = kwargs["attention_mask"], kwargs.get("position_ids")
        if past_key_values is not None:
            input_ids = input_ids[:, past_key_values[0][0].shape[2] - mask.shape[1] :]
        inputs = {"input_ids": input_ids}
        if inputs_embeds is not None and past_key_values is None:
            inputs = {"inputs_embeds": inputs_embeds}
        if positions is None:
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -next(iter(inputs.values())).shape[1] :]
        cached = {"past_key_values": past_key_values, "use_cache": kwargs.get("use_cache", True)}
        return {**inputs, **cached, "attention_mask": mask, "position_ids": positions}

    @staticmethod
    def _reorder_cache(past_key_values, beam_idx):
        return tuple((key[beam_idx], value[beam_idx]) for key, value in past_key_values)


class ObjectModel(TupleModel):
    """The style of early 2024: a cache object inside, and tuples outside unless the caller brings an object."""

    _supports_cache_class = True

    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        inputs_embeds=None,
        use_cache=True,
        output_attentions=None,
        output_hidden_states=None,
        return_dict=None,
    ):
        from transformers.cache_utils import Cache, DynamicCache

        is_object = isinstance(past_key_values, Cache)
        cache = past_key_values if is_object else DynamicCache.from_legacy_cache(past_key_values)
        assert cache.get_max_length() != -1
        hidden, mask = self.embed(input_ids, inputs_embeds, attention_mask, position_ids, cache.get_usable_length(1))
        for index, block in enumerate(self.blocks):
            query, key, value = block.project(hidden)
            held = (tensor[:, :, : mask.shape[1]] for tensor in cache.update(key, value, index, {}))
            hidden = block.attend(hidden, query, *held, mask)
        past = cache if is_object else cache.to_legacy_cache()
        return CausalLMOutputWithPast(logits=self.lm_head(hidden), past_key_values=past if use_cache else None)
