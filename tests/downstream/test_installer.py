"""`install()` leaves shipped models as they were, and `uninstall()` leaves no trace."""

import copy
import sys

import pytest
import scenarios
import torch
import transformers
from relics import relic, reloaded, shipped, uninstalled  # noqa: F401
from scenarios import tokens

import kvcompat
from kvcompat.adapters.release import within
from kvcompat.downstream.shims.registry import SHIMS, Shim, apply


def state():
    """Every name in the loaded modules of transformers and in their classes."""
    modules = [
        m for name, m in list(sys.modules.items()) if name.startswith("transformers.") and hasattr(m, "__file__")
    ]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    names = {(owner, name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}
    return {key: id(value) for key, value in names.items()}, list(sys.meta_path), names


def test_uninstall_leaves_no_trace():
    shipped()
    with kvcompat.install():  # loads what the shims import
        pass
    before = state()
    with kvcompat.install():
        assert state()[0] != before[0]
    assert state()[:2] == before[:2]


def test_a_block_inside_an_installation_does_not_end_it():
    kvcompat.install()
    with kvcompat.install():
        pass
    assert relic().generate(tokens(3), max_new_tokens=1).shape == (1, 4)
    kvcompat.uninstall()
    assert "__call__" not in vars(transformers.PreTrainedModel)


def test_a_failed_installation_changes_nothing():
    def broken(patches):
        raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        apply([*SHIMS, Shim(broken)])
    assert "__call__" not in vars(transformers.PreTrainedModel)


def gpt2():
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=4, eos_token_id=95)
    return scenarios.randomise(transformers.GPT2LMHeadModel(config))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
    return scenarios.randomise(transformers.T5ForConditionalGeneration(config))


@pytest.mark.parametrize("make", [shipped, lambda: shipped("Mistral", sliding_window=4), gpt2, t5])
def test_shipped_models_give_exactly_their_results(make, tmp_path):
    def results():
        model = reloaded(make(), tmp_path)
        return [scenario(model) for scenario in (*scenarios.REQUIRED, scenarios.by_hand)]

    before = results()
    with kvcompat.install():
        after = results()
    for old, new in zip(before, after, strict=True):
        assert torch.equal(old.pop("logits"), new.pop("logits"))
        assert old == new


@pytest.mark.skipif(not within("5.20"), reason="earlier releases cannot copy a sliding cache in this way")
def test_transformers_still_sees_the_window_of_a_sliding_layer():
    model = shipped("Mistral", sliding_window=4)
    cache = model(tokens(3)).past_key_values
    before = transformers.DynamicCache(copy.deepcopy(cache)).is_sliding
    with kvcompat.install():
        assert transformers.DynamicCache(cache).is_sliding == before


def test_gradient_checkpointing_still_recomputes():
    with kvcompat.install(), torch.enable_grad():
        model, calls = shipped().train(), []
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        model(tokens(4), labels=tokens(4), use_cache=False).loss.backward()
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.skipif(not within("4.56"), reason="older models do not compile to one graph with this torch")
def test_a_shipped_model_still_compiles_to_one_graph():
    def logits():
        torch.compiler.reset()
        return torch.compile(shipped(), fullgraph=True, backend="eager")(tokens(5)).logits

    right = logits()
    with kvcompat.install():
        assert torch.equal(logits(), right)
