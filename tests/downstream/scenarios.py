"""Ways of using a model whose results must not depend on the release. Needs only torch and transformers."""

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


def generation(model, ids, **options):
    """The tokens and scores of `generate`, with the input length of each step and the class of the cache."""
    steps, caches = [], []

    def watch(_, args, kwargs, outputs):
        names = ("decoder_input_ids", "inputs_embeds", "input_ids")
        steps.append(next(kwargs[name] for name in names if kwargs.get(name) is not None).shape[1])
        caches.append(type(outputs.get("past_key_values")).__name__)

    if ids is not None:
        options.setdefault("attention_mask", (ids != PAD).long())
    settings = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_scores": True}
    with model.register_forward_hook(watch, with_kwargs=True):
        result = model.generate(ids, pad_token_id=PAD, **{**settings, **options})
    return {
        "tokens": result.sequences.tolist(),
        "logits": torch.stack(result.scores),
        "steps": steps,
        "cache": caches[-1],
    }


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


REQUIRED = (forward, greedy, padded, beams)
ALL = (*REQUIRED, by_hand, uncached, embeddings, prefix, prefix_object)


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
