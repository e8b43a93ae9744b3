"""For each shim of configs, loading and `generate`, old code that needs it. A probe has its shim's name."""

import scenarios
import torch
import transformers
from relics import build, close, old_code, relic, reloaded, same_as_uncached, shipped
from safetensors.torch import load_file
from scenarios import generation, tokens
from torch import nn


def own_configs(folder):
    scaling = {"type": "linear", "factor": 2.0}
    config = old_code().RelicConfig(rope_scaling=dict(scaling), forced_eos_token_id=7)
    assert (config.rope_scaling, config.forced_eos_token_id, config.num_beams) == (scaling, 7, 1)
    assert config.tie_word_embeddings
    assert generation(relic(forced_eos_token_id=7), tokens(4))["tokens"][0][-1] == 7


def shipped_configs(folder):
    config = transformers.LlamaConfig(rope_theta=123.0)
    assert (config.rope_theta, config.rope_scaling, config.is_decoder) == (123.0, None, False)
    assert (
        transformers.LlamaConfig(rope_scaling={"rope_type": "linear", "factor": 2.0}).rope_scaling["type"] == "linear"
    )


def mask_methods(folder):
    model, lowest = relic(is_decoder=True), torch.finfo(torch.float32).min
    assert model.get_head_mask(None, 2) == [None, None]
    assert model.get_head_mask(torch.ones(4), 2).shape == (2, 1, 4, 1, 1)
    mask = torch.tensor([[0, 1, 1]])
    assert model.invert_attention_mask(mask).tolist() == [[[[lowest, 0, 0]]]]
    assert model.get_extended_attention_mask(mask, (1, 2)).tolist() == [[[[lowest, 0, lowest], [lowest, 0, 0]]]]


def support_flags(folder):
    class Wrapper(old_code().TupleModel):
        _supports_sdpa = property(lambda self: self.blocks is not None)

    assert build(Wrapper).config._attn_implementation == "sdpa"


def own_resizing(folder):
    class Growing(old_code().TupleModel):
        def _resize_token_embeddings(self, new_num_tokens, pad_to_multiple_of=None):
            self.embed_tokens = self._get_resized_embeddings(self.embed_tokens, new_num_tokens, pad_to_multiple_of)
            return self.embed_tokens

    assert len(build(Growing).resize_token_embeddings(97, pad_to_multiple_of=8).weight) == 104


def reentrant_checkpoints(folder):
    class Frugal(old_code().TupleModel):
        supports_gradient_checkpointing, gradient_checkpointing = True, False

    model, recording = build(Frugal), []
    model.gradient_checkpointing_enable()
    with torch.enable_grad():
        run = model._gradient_checkpointing_func
        run(lambda x: recording.append(torch.is_grad_enabled()) or x * 2, torch.ones(1, requires_grad=True))
    assert recording == [False]


def float32_modules(folder):
    class Precise(old_code().TupleModel):
        _keep_in_fp32_modules = ("table",)

    assert "table" in build(Precise)._keep_in_fp32_modules


def constructed_state(folder):
    class Scaled(old_code().TupleModel):
        def __init__(self, config):
            super().__init__(config)
            self.scale = nn.Parameter(torch.full((64,), 7.0))

    model = build(Scaled)
    loaded = reloaded(model, folder, without=["scale"])
    assert loaded.scale.tolist() == [7.0] * 64
    close(loaded(tokens(5)).logits, model(tokens(5)).logits)


def shared_parameters(folder):
    class Shared(old_code().TupleModel):
        def __init__(self, config):
            super().__init__(config)
            self.blocks[1].out.bias = self.blocks[0].out.bias

    model = build(Shared)
    close(reloaded(model, folder).blocks[1].out.bias, model.blocks[0].out.bias)


def loaded_weights(folder):
    class Gated(old_code().TupleModel):
        def __init__(self, config):
            super().__init__(config)
            self.blocks[0].gate = nn.Parameter(torch.ones(1))
            self.extra = nn.Linear(32, 32)

    model = build(Gated)
    loaded = reloaded(model, folder, without=["blocks.0.gate", "extra.weight", "extra.bias"])
    close(loaded.blocks[0].out.weight, model.blocks[0].out.weight)
    assert 0.25 < loaded.extra.weight.std() < 0.35


def default_dtype(folder):
    model = relic().to(torch.bfloat16)
    assert reloaded(model, folder).dtype == torch.float32
    assert reloaded(model, folder, torch_dtype="auto").dtype == torch.bfloat16


def checkpoint_keys(folder):
    code = old_code()

    class Experts(code.TupleModel):
        def __init__(self, config):
            super().__init__(config)
            experts = nn.ModuleList(nn.ModuleDict({"down_proj": nn.Linear(2, 2, bias=False)}) for _ in range(2))
            self.blocks[0].mlp = nn.ModuleDict({"experts": experts})

    for shipped_type in ("qwen2_moe", "mixtral"):
        code.RelicConfig.model_type = shipped_type
        model = build(Experts, tie_word_embeddings=False)
        close(reloaded(model, folder).state_dict(), model.state_dict())
        model.save_pretrained(folder)
        close(load_file(folder / "model.safetensors"), dict(model.state_dict()))


def untied_head(folder):
    class Untied(old_code().RelicBase):
        def forward(self, input_ids):
            return self.lm_head(self.embed_tokens(input_ids))

    model = build(Untied)
    model.tie_weights()
    assert model.lm_head.weight is not model.embed_tokens.weight


def outer_tie_setting(folder):
    model = relic(tie_word_embeddings=False, decoder=transformers.PretrainedConfig())
    assert model.lm_head.weight is not model.embed_tokens.weight


def tied_weights(folder):
    class Tied(old_code().TupleModel):
        def tie_weights(self):
            super().tie_weights()
            self._tie_or_clone_weights(self.blocks[1].out, self.blocks[0].out)

    reloaded(build(Tied), folder).save_pretrained(folder)
    model = Tied.from_pretrained(folder)
    assert model.lm_head.weight is model.embed_tokens.weight
    assert model.blocks[1].out.weight is model.blocks[0].out.weight


def post_init(folder):
    class Unfinished(old_code().RelicBase):
        def forward(self, input_ids):
            return self.lm_head(self.embed_tokens(input_ids))

    model = build(Unfinished)
    close(reloaded(model, folder)(tokens(3)), model(tokens(3)))


def generation_mixin(folder):
    assert relic().generate(tokens(3), max_new_tokens=2).shape == (1, 5)


def old_protocol(folder):
    class Counting(old_code().TupleModel):
        def _update_model_kwargs_for_generation(self, outputs, model_kwargs, is_encoder_decoder=False):
            mask = nn.functional.pad(model_kwargs["attention_mask"], (0, 1), value=1)
            return {**model_kwargs, "attention_mask": mask, "past_key_values": outputs.past_key_values}

    model = build(Counting)
    same_as_uncached(scenarios.greedy(model), scenarios.uncached(model), [9, 1, 1, 1, 1])
    close(scenarios.prefix(model)["logits"], scenarios.uncached(model)["logits"])
    model = relic("ObjectModel")
    close(scenarios.embeddings(model)["logits"], scenarios.uncached(model)["logits"])


def extract_past(folder):
    model = relic()
    outputs = model(tokens(3))
    name, past = model._extract_past_from_model_output(outputs)
    assert name == "past_key_values"
    assert past is model._extract_past_from_model_output(outputs)[1]
    assert past is model._extract_past_from_model_output(outputs, standardize_cache_format=False)


def first_positions(folder):
    model = shipped()
    kwargs = {"past_key_values": model(tokens(4), use_cache=True).past_key_values}
    assert model._get_initial_cache_position(tokens(6), kwargs)["cache_position"].tolist() == [4, 5]


def loops_by_hand(model):
    got = scenarios.own_loop(model)
    close(got["logits"], scenarios.padded(model)["logits"][:4])
    assert got["steps"] == [9, 1, 1, 1]


def own_loops(folder):
    loops_by_hand(model := relic())
    kwargs = model._update_model_kwargs_for_generation(model(tokens(3)), {"cache_position": torch.arange(3)})
    assert kwargs["cache_position"].tolist() == [3]


def optional_positions(folder):
    loops_by_hand(shipped())


def logits_warpers(folder):
    model, scores = relic(), torch.arange(8.0)[None]
    config = transformers.GenerationConfig(do_sample=True, temperature=0.5, top_k=2, max_length=4)
    nothing = transformers.LogitsProcessorList()
    processors = model._get_logits_processor(config, 3, tokens(3), None, nothing)
    warped = model._get_logits_warper(config)(tokens(3), processors(tokens(3), scores))
    assert warped[0, -3:].tolist() == [-torch.inf, 12, 14]
    assert model._get_stopping_criteria(config, transformers.StoppingCriteriaList())(tokens(4), scores)


def inherited_preparation(folder):
    loops_by_hand(shipped())
    model, ids, mask = shipped(), tokens(6), torch.tensor([[0, 1, 1, 1, 1, 1]])
    past = model(ids[:, :5], use_cache=True).past_key_values
    inputs = model.prepare_inputs_for_generation(ids, past, attention_mask=mask)
    assert inputs["past_key_values"] is past
    assert (inputs["input_ids"].tolist(), inputs["position_ids"].tolist()) == (ids[:, 5:].tolist(), [[4]])


def old_keywords(folder):
    model, ids = relic(), tokens(6)
    past = model(ids[:, :5]).past_key_values
    close(model(ids[:, 5:], cache=past, cache_position=torch.tensor([5])).logits, model(ids).logits[:, 5:])


def leading_bos(folder):
    model, ids = shipped(bos_token_id=1), tokens(6, rows=2)
    new = model.generate(ids, max_new_tokens=4)[:, 6:]
    for requirement, start in (("==4.37.2", [1]), ("==4.38.2", []), (">=4.30", [])):
        project = folder / requirement.strip("=>")
        project.mkdir()
        (project / "requirements.txt").write_text(f"transformers{requirement}")
        for limit in ({"max_new_tokens": 4}, *([{"max_length": 5}] if start else [])):
            call = compile("model.generate(inputs_embeds=embeds, **limit)", project / "chat.py", "eval")
            got = eval(
                call, {"__name__": "chat", "model": model, "embeds": model.model.embed_tokens(ids), "limit": limit}
            )
            assert got.tolist() == [start + row for row in new.tolist()]
