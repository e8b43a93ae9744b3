"""Ways of using a model whose results must not depend on the release. Needs only torch and transformers."""

import copy
import tempfile
from contextlib import contextmanager

import torch

VOCAB, PAD = 96, 0


def tokens(length, rows=1, seed=1):
    return torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def randomise(model):
    """Weights that are large enough for a cache fault to show, and that no initialiser would produce."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + noise / 10 if weight.ndim == 1 and name.endswith("weight") else noise * 0.2)
    return model.eval()


@contextmanager
def watched(model):
    """Yields a dictionary that gets the input length of each step and the class of the last cache."""
    seen = {"steps": []}

    def watch(_, args, kwargs, outputs):
        names = ("decoder_input_ids", "inputs_embeds", "input_ids")
        seen["steps"].append(next(kwargs[name] for name in names if kwargs.get(name) is not None).shape[1])
        seen["cache"] = type(outputs.get("past_key_values")).__name__

    with model.register_forward_hook(watch, with_kwargs=True):
        yield seen


def generation(model, ids, **options):
    """The tokens and scores of `generate`, and what `watched` saw."""
    if ids is not None:
        options.setdefault("attention_mask", (ids != PAD).long())
    settings = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_scores": True}
    with watched(model) as seen:
        result = model.generate(ids, pad_token_id=PAD, **{**settings, **options})
    return {"tokens": result.sequences.tolist(), "logits": torch.stack(result.scores), **seen}


def _inputs(model, ids):
    if model.config.is_encoder_decoder:
        return {"input_ids": tokens(7, seed=2), "decoder_input_ids": ids}
    return {"input_ids": ids}


def forward(model):
    return {"logits": model(**_inputs(model, tokens(9)), use_cache=False).logits}


def by_hand(model):
    ids = tokens(9)
    past = model(**_inputs(model, ids[:, :8]), use_cache=True).past_key_values
    return {"logits": model(**_inputs(model, ids[:, 8:]), past_key_values=past, use_cache=True).logits}


def greedy(model):
    return generation(model, tokens(9))


def uncached(model):
    return generation(model, tokens(9), use_cache=False)


def padded(model):
    ids = tokens(9, rows=2)
    ids[1, :3] = PAD
    return generation(model, ids)


def beams(model):
    return generation(model, tokens(9, rows=2), num_beams=3)


def embeddings(model):
    ids = tokens(9)
    result = generation(
        model, None, inputs_embeds=model.get_input_embeddings()(ids), attention_mask=torch.ones_like(ids)
    )
    new = len(result["logits"])  # older releases start with a dummy token
    return {**result, "tokens": [row[-new:] for row in result["tokens"]]}


def prefix(model):
    """`generate(past_key_values=...)` with what the model itself returned."""
    ids = tokens(9)
    return generation(model, ids, past_key_values=model(input_ids=ids[:, :8], use_cache=True).past_key_values)


def prefix_object(model):
    """`generate(past_key_values=...)` with a cache object."""
    from transformers.cache_utils import DynamicCache

    ids, cache = tokens(9), DynamicCache()
    model(input_ids=ids[:, :6], past_key_values=cache, use_cache=True)
    assert cache.get_seq_length() == 6
    return generation(model, ids, past_key_values=cache)


def second_turn(model):
    """A second `generate` that goes on from the cache of the first."""
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    first = model.generate(tokens(5), attention_mask=torch.ones(1, 5, dtype=torch.long), pad_token_id=PAD, **options)
    ids = torch.cat([first.sequences, tokens(2, seed=2)], 1)
    return generation(model, ids, past_key_values=first.past_key_values, attention_mask=torch.ones_like(ids))


def static(model):
    """For the models whose release has a `StaticCache` that `generate` takes."""
    from transformers.cache_utils import StaticCache

    assert model._supports_static_cache and not hasattr(model, "_setup_cache")
    cache = StaticCache(config=model.config, max_batch_size=1, max_cache_len=20, device="cpu", dtype=torch.float32)
    return generation(model, tokens(9), past_key_values=cache)


def sampled(model):
    torch.manual_seed(0)
    return generation(model, tokens(9), do_sample=True, temperature=0.7, top_p=0.9, num_return_sequences=2)


def _looped(model, ids, kwargs):
    logits = []
    with watched(model) as seen:
        for _ in range(4):
            outputs = model(**model.prepare_inputs_for_generation(ids, **kwargs), return_dict=True)
            kwargs = model._update_model_kwargs_for_generation(outputs, kwargs, is_encoder_decoder=False)
            logits.append(outputs.logits[:, -1])
            ids = torch.cat([ids, logits[-1].argmax(-1, keepdim=True)], 1)
    return {"logits": torch.stack(logits), **seen}


def own_loop(model):
    """A decoding loop built from the methods of `generate`, as streaming chat code has."""
    ids = tokens(9, rows=2)
    ids[1, :3] = PAD
    kwargs = {"attention_mask": (ids != PAD).long(), "use_cache": True}
    return _looped(model, ids, kwargs)


def own_loop_with_positions(model):
    """The same from 4.41 on, where the loop also keeps `cache_position`."""
    from transformers.cache_utils import DynamicCache

    ids = tokens(9)
    kwargs = {"attention_mask": torch.ones_like(ids), "use_cache": True, "past_key_values": DynamicCache()}
    kwargs = model._get_initial_cache_position(ids, kwargs)
    return _looped(model, ids, kwargs)


def inner_states(model):
    outputs = model(**_inputs(model, tokens(9)), output_hidden_states=True, output_attentions=True, return_dict=False)
    states = [each for group in outputs[-2:] for each in group if isinstance(each, torch.Tensor)]
    return {"logits": torch.cat([each.flatten() for each in (outputs[0], *states)])}


def generated_states(model):
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_hidden_states": True}
    result = model.generate(tokens(9), pad_token_id=PAD, **options)
    steps = result.decoder_hidden_states if model.config.is_encoder_decoder else result.hidden_states
    return {"logits": torch.cat([state.flatten() for step in steps for state in step])}


def gradients(model):
    """Those of the embeddings, with gradient checkpointing."""
    model = copy.deepcopy(model).train()
    model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    with torch.enable_grad():
        model(**_inputs(model, tokens(9)), labels=tokens(9), use_cache=False).loss.backward()
    return {"logits": model.get_input_embeddings().weight.grad}


def resized(model):
    model = copy.deepcopy(model)
    model.resize_token_embeddings(VOCAB + 8)
    logits = forward(model)["logits"]
    return {"logits": logits[..., :VOCAB], "tokens": logits.shape[-1]}


def saved_again(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return greedy(type(model).from_pretrained(folder))


REQUIRED = (forward, greedy, padded, beams)
ALL = (*REQUIRED, by_hand, uncached, embeddings, prefix, prefix_object, second_turn, static, sampled, own_loop)
ALL += (own_loop_with_positions, inner_states, generated_states, gradients, resized, saved_again)


def logit_gap(got, right):
    """The largest difference. A token that both results forbid has none."""
    got, right = got["logits"].float(), right["logits"].float()
    return float((got - right).abs().masked_fill(got == right, 0).max()) if got.shape == right.shape else torch.inf


def differences(got, right):
    """What differs between two results of a scenario."""
    found = [f"{key} {got[key]}, not {right[key]}" for key in ("tokens", "steps") if got.get(key) != right.get(key)]
    # Releases differ in whether `generate` makes a DynamicCache or lets the model make tuples.
    if got.get("cache") != right.get("cache") and {got["cache"], right["cache"]} != {"tuple", "DynamicCache"}:
        found.append(f"cache {got['cache']}, not {right['cache']}")
    if not (gap := logit_gap(got, right)) <= 1e-3:  # NaN fails too
        found.append(f"logits off by {gap:.3g}")
    return found
