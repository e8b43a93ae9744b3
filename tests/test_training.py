"""Gradient checkpointing with caches."""

import pytest
import torch
import torch.utils.checkpoint
import transformers
from harness import attached, close, decoder, full, static, step, tokens, uncached

import kvcompat
from kvcompat import CacheError, DynamicCache
from kvcompat.storage.tensors import bytes_of

pytestmark = full
KINDS = {
    "growing": DynamicCache,
    "rolling": lambda: kvcompat.RollingCache(window=6, sinks=1),
    "static": lambda: static(decoder(), 16),
    "static-sliding": lambda: static(decoder("Mistral", sliding_window=5), 16),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def with_gradients(defaults):
    with torch.enable_grad():
        yield


def gradient(make, call):
    """Of two hand-written attention layers over four chunks. They reach the cache through a closure."""
    cache = make()
    torch.manual_seed(0)
    weight = torch.randn(2, 3, 8, 8).div(3).requires_grad_()

    def block(hidden, layer):
        queries, keys, values = ((hidden + cache.get_seq_length(layer) / 10) @ each for each in weight[layer])
        return torch.nn.functional.scaled_dot_product_attention(queries, *cache.update(keys, values, layer))

    loss = sum(call(block, call(block, chunk, 0), 1).square().sum() for chunk in torch.randn(4, 1, 2, 3, 8))
    held = cache.layers[1].keys.clone()
    first = torch.autograd.grad(loss, weight, retain_graph=True)[0]
    close(torch.autograd.grad(loss, weight)[0], first, 0)
    assert cache.get_seq_length() == 12 and torch.equal(cache.layers[1].keys, held)
    return first


def directly(block, *args):
    return block(*args)


@each_kind
def test_checkpoint_gives_the_same_gradients(make):
    close(gradient(make, kvcompat.checkpoint), gradient(make, directly), 1e-5)
    close(gradient(make, lambda *args: kvcompat.checkpoint(kvcompat.checkpoint, *args)), gradient(make, directly), 1e-5)


def test_a_static_cache_has_the_gradients_of_a_growing_one():
    close(gradient(KINDS["static"], directly), gradient(DynamicCache, directly), 1e-5)


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_own_checkpoint_names_the_fix(make, reentrant):
    cache, chunk = make(), torch.randn(1, 2, 3, 8, requires_grad=True)
    output = torch.utils.checkpoint.checkpoint(lambda x: cache.update(x, x, 0)[0].exp(), chunk, use_reentrant=reentrant)
    with pytest.raises(CacheError, match=r"kvcompat\.checkpoint"):
        output.sum().backward()
    assert cache.get_seq_length() == 3


@each_kind
def test_detach_cuts_the_history(make):
    cache, (old, new) = make(), (torch.randn(1, 2, 3, 8, requires_grad=True) for _ in range(2))
    cache.update(old, old, 0)
    cache.detach().update(new, new, 0)[0].sum().backward()
    assert old.grad is None and new.grad.any()


@pytest.mark.parametrize(
    "make",
    [lambda model: DynamicCache(), static, lambda model: transformers.DynamicCache()],
    ids=["growing", "static", "stock"],
)
def test_gradient_checkpointing_enable_keeps_a_trainable_prefix(make):
    results = []
    for model, checkpoints in ((attached().train(), True), (decoder().train(), False)):
        if checkpoints:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        calls, cache, prefix = [], make(model), torch.randn(2, 2, 1, 2, 3, 8, requires_grad=True)
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        for layer in (0, 1):
            cache.update(*prefix[layer], layer)
        sum(step(model, chunk, cache).square().mean() for chunk in tokens(8).split(4, 1)).backward()
        assert (cache.get_seq_length(), len(calls)) == (11, 4 if checkpoints else 2)
        results.append(torch.cat([prefix.grad.flatten(), model.model.layers[0].self_attn.k_proj.weight.grad.flatten()]))
    close(*results, 1e-5)


def test_an_attached_model_trains_without_a_cache():
    model, reference = attached().train(), decoder().train()
    model.gradient_checkpointing_enable()
    for each in (model, reference):
        uncached(each, tokens(8)).square().mean().backward()
    close(model.lm_head.weight.grad, reference.lm_head.weight.grad, 1e-5)


def test_checkpointing_keeps_less_for_the_backward_pass():
    def kept(call):
        model, cache, saved = decoder().train(), DynamicCache(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda each: each):
            for chunk in tokens(512).split(64, 1):
                call(lambda ids: step(model, ids, cache).sum(), chunk)
        return bytes_of(*saved) + cache.nbytes

    assert kept(kvcompat.checkpoint) < kept(directly) / 10
