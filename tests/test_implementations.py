"""Models loaded with flash or flex attention. Only the kernels are stand-ins: all around them is transformers' own."""

import pytest
import torch
from harness import CACHES, decoder, full, generate, left_padded, same, since, tokens
from torch.nn.attention import flex_attention as flex

import kvcompat
from kvcompat.adapters.release import within

pytestmark = full
FLASH, FLEX = "flash_attention_2", "flex_attention"
PADDED = left_padded(tokens(14), tokens(9, seed=2))


def scores_of(query, keys, scale):
    return query @ keys.repeat_interleave(query.shape[1] // keys.shape[1], 1).mT * (scale or query.shape[3] ** -0.5)


def weighted(scores, visible, values):
    weights = scores.masked_fill(~visible, -torch.inf).softmax(3).nan_to_num(0)
    return weights @ values.repeat_interleave(scores.shape[1] // values.shape[1], 1)


def flash(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, **_):
    """As FlashAttention, it has heads after tokens, and aligns the last query with the last key."""
    scores = scores_of(q.transpose(1, 2), k.transpose(1, 2), softmax_scale)
    visible, last = torch.ones(scores.shape[2:], dtype=torch.bool), k.shape[1] - q.shape[1]
    visible = visible.tril(last) if causal else visible
    visible = visible.triu(last - window_size[0]) if window_size[0] >= 0 else visible
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return weighted(scores, visible, v.transpose(1, 2)).transpose(1, 2)


def flash_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, window_size=(-1, -1), softcap=0.0, **options
):
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    rows = q.split(cu_seqlens_q.diff().tolist()), *(each.split(cu_seqlens_k.diff().tolist()) for each in (k, v))
    options |= {"window_size": window_size, "softcap": softcap}
    return torch.cat([flash(*(each[None] for each in row), **options)[0] for row in zip(*rows, strict=True)])


def unpad(states, mask):
    picks, lengths = mask.flatten().nonzero()[:, 0], mask.sum(1)
    return states.flatten(0, 1)[picks], picks, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.max())


def pad(states, picks, rows, length):
    return (
        states.new_zeros(rows * length, *states.shape[1:])
        .index_copy(0, picks.long(), states)
        .unflatten(0, (rows, length))
    )


def flex_kernel(query, keys, values, score_mod, block_mask, scale=None, **_):
    scores = scores_of(query, keys, scale)
    for axis in reversed(range(4)):
        score_mod = torch.vmap(score_mod, (0, *(0 if each == axis else None for each in range(4))))
    scores = score_mod(scores, *map(torch.arange, scores.shape))
    if block_mask is None:
        return weighted(scores, torch.tensor(True), values)
    assert tuple(block_mask.seq_lengths) == scores.shape[2:]
    return weighted(scores, flex.create_mask(block_mask.mask_mod, len(query), 1, *scores.shape[2:], "cpu"), values)


@pytest.fixture(params=[FLASH, pytest.param(FLEX, marks=since("4.57"))])
def loaded(request, monkeypatch):
    """Makes models with that implementation."""
    from transformers import modeling_flash_attention_utils as glue

    if request.param == FLEX:
        monkeypatch.setattr("transformers.integrations.flex_attention.compile_friendly_flex_attention", flex_kernel)
        uncompiled = lambda *args, _compile=False, **named: flex.create_block_mask(*args, **named)  # noqa: E731
        monkeypatch.setattr("transformers.masking_utils.create_block_mask", uncompiled)
    elif within("4.57"):
        for name in ("_flash_fn", "_flash_varlen_fn", "_loaded_implementation"):
            monkeypatch.setattr(glue, name, None, raising=False)
        with_cache = [None] if hasattr(glue, "_flash_with_kvcache_fn") else []
        monkeypatch.setattr(glue, "_lazy_imports", lambda *_, **__: (flash, flash_varlen, *with_cache, pad, unpad))
    elif not within("4.50"):
        parts = {"flash_attn_func": flash, "flash_attn_varlen_func": flash_varlen, "pad_input": pad}
        parts |= {"unpad_input": unpad, "index_first_axis": torch.Tensor.__getitem__}
        for name, part in (parts | {"_flash_supports_window_size": True}).items():
            monkeypatch.setattr(glue, name, part, raising=False)
    else:
        pytest.skip("these releases load the kernels in other ways")

    def load(family="Llama", **changes):
        model = decoder(family, attn_implementation="eager", **changes)
        model.config._attn_implementation = request.param
        return model

    return load


@pytest.mark.parametrize("name", ["dynamic", "static", "quantized"])
def test_conformance(name, loaded):
    model = kvcompat.attach(loaded(initializer_range=0.15))
    report = kvcompat.verify(model, lambda: CACHES[name](model))
    assert report and sum(check.status == "pass" for check in report.checks) >= 6, str(report)


FAMILIES = [
    pytest.param("Llama", {}, id="plain"),
    pytest.param("Mistral", {"sliding_window": 6}, id="sliding", marks=since("4.57")),
    pytest.param(
        "Gemma2", {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 2.0}, id="softcap", marks=since("4.57")
    ),
]


@pytest.mark.parametrize(("family", "changes"), FAMILIES)
@pytest.mark.parametrize("name", CACHES)
def test_every_cache_gives_the_logits_of_eager_attention(name, family, changes, loaded):
    models = loaded(family, **changes), decoder(family, attn_implementation="eager", **changes)
    ids = left_padded(tokens(26), tokens(9, seed=2))
    same(*(generate(kvcompat.attach(model), ids, CACHES[name](model), new=4, num_beams=2) for model in models))


@pytest.mark.parametrize("name", ["dynamic", pytest.param("static", marks=since("4.53")), "quantized"])
def test_without_attach(name, loaded):
    """Before 4.53, `generate` makes a mask of four axes for any static cache, which flash attention cannot take."""
    models = loaded(), decoder(attn_implementation="eager")
    same(*(generate(model, PADDED, CACHES[name](model), new=4) for model in models))


def test_padded_questions_read_one_copy_of_their_context(loaded):
    model, context, cache = kvcompat.attach(loaded()), tokens(300), kvcompat.DynamicCache()
    model(context, past_key_values=cache)
    ids = left_padded(*(torch.cat([context, tokens(length, seed=length)], 1) for length in (2, 5)))
    same(generate(model, ids, cache, new=3), generate(decoder(), ids, new=3, use_cache=False))
    assert cache.layers[0].store.spans[0].rows == 1


@pytest.mark.parametrize(("family", "changes"), FAMILIES)
def test_replay(family, changes, loaded, replayed):
    model, plain = loaded(family, **changes), decoder(family, attn_implementation="eager", **changes)
    same(generate(kvcompat.attach(model, fast=True), PADDED), generate(plain, PADDED, use_cache=False))
    assert replayed.replays == 3
