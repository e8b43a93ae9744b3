"""Old patches on a shipped model, which relied on the cache going through `generate` as tuples."""

import pytest
import scenarios
import torch
import transformers
from relics import close, pair_attention, same_as_uncached, shipped, uninstalled  # noqa: F401
from scenarios import generation, tokens

import kvcompat
from kvcompat.adapters.release import within

pytestmark = pytest.mark.skipif(not within("4.48"), reason="the shims for shipped models start with 4.48")


@pytest.mark.parametrize("family, settings", [("Llama", {}), ("Mistral", {"sliding_window": 4})])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_patched_preparation_gets_none_and_then_tuples(family, settings, beams):
    got = []

    def prepare(input_ids, past_key_values=None, attention_mask=None, **kwargs):
        got.append(type(past_key_values))
        done = past_key_values[0][0].shape[2] if isinstance(past_key_values, tuple) else 0
        return {"input_ids": input_ids[:, done:], "past_key_values": past_key_values, "use_cache": True}

    with kvcompat.install():
        model = shipped(family, **settings)
        right = generation(model, tokens(9), use_cache=False, num_beams=beams)
        model.prepare_inputs_for_generation = prepare
        same_as_uncached(generation(model, tokens(9), num_beams=beams), right, [9, 1, 1, 1, 1])
    assert got == [type(None)] + [tuple] * 4


def evicting(model, keep):
    inner = model.model.forward

    def wrapper(*args, **kwargs):
        outputs = inner(*args, **kwargs)
        outputs.past_key_values = [[k[:, :, -keep:], v[:, :, -keep:]] for k, v in outputs.past_key_values]
        return outputs

    model.model.forward = wrapper
    return model


def test_a_wrapper_may_return_lists():
    with kvcompat.install():
        same_as_uncached(scenarios.padded(evicting(shipped(), 99)), scenarios.padded(shipped()), [9, 1, 1, 1, 1])


def test_positions_follow_a_mask_that_old_code_holds_to_the_size_of_its_cache():
    def update(outputs, model_kwargs, is_encoder_decoder=False):
        past = outputs.past_key_values
        mask = torch.ones(1, past[0][0].shape[2] + 1, dtype=torch.long)
        return {**model_kwargs, "past_key_values": past, "attention_mask": mask}

    with kvcompat.install():
        model = evicting(shipped(), 6)
        model._update_model_kwargs_for_generation = update
        got = generation(model, tokens(5))
        ids, past = tokens(5), None
        for logits in got["logits"]:
            outputs = model(ids, past_key_values=past and transformers.DynamicCache.from_legacy_cache(past))
            close(logits, outputs.logits[:, -1])
            ids, past = outputs.logits[:, -1:].argmax(-1), outputs.past_key_values


@pytest.mark.skipif(not within("4.56"), reason="the keyword still has its old name")
def test_a_hook_can_put_in_another_cache_under_the_old_name():
    mine, given = transformers.DynamicCache(), transformers.DynamicCache()
    with kvcompat.install():
        model = shipped(num_hidden_layers=1)
        model.model.layers[0].self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: kwargs.update(past_key_value=mine), with_kwargs=True
        )
        model(tokens(5), past_key_values=given)
    assert (mine.get_seq_length(), given.get_seq_length()) == (5, 0)


def test_an_attention_class_that_does_not_know_its_layer():
    class Attention(torch.nn.Module):
        forward = pair_attention

        def __init__(self, other):
            super().__init__()
            sizes = ("num_heads", "num_key_value_heads", "num_key_value_groups", "head_dim", "hidden_size")
            for name in (*sizes, "config", "rotary_emb", "q_proj", "k_proj", "v_proj", "o_proj"):
                setattr(self, name, getattr(other, name))

    with kvcompat.install():
        model, right = shipped(), scenarios.uncached(shipped())
        for layer in model.model.layers:
            layer.self_attn = Attention(layer.self_attn)
        same_as_uncached(scenarios.greedy(model), right, [9, 1, 1, 1, 1])
        same_as_uncached(scenarios.uncached(model), right, right["steps"])


@pytest.mark.parametrize("requirement, kind", [("==4.38.2", tuple), ("==4.48.3", transformers.Cache)])
def test_code_that_got_tuples_can_pass_one_cache_to_several_calls(requirement, kind, tmp_path):
    (tmp_path / "requirements.txt").write_text(f"transformers{requirement}\n")
    names = {"__name__": "old_script"}
    exec(compile("def call(model, ids, **named): return model(ids, **named)", tmp_path / "old.py", "exec"), names)
    with kvcompat.install():
        model, ids = shipped("Mistral", sliding_window=4), tokens(9)
        past = names["call"](model, ids[:, :8]).past_key_values
        assert isinstance(past, kind)
        for _ in range(3 if kind is tuple else 1):
            close(names["call"](model, ids[:, 8:], past_key_values=past).logits, model(ids).logits[:, 8:])
