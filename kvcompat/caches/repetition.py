"""Have the model repeat the tokens in a compressed cache's tail, for kvzip to score them."""

from typing import cast

import torch
from torch import Tensor

from kvcompat.adapters import plan
from kvcompat.adapters.attention import AttentionCall
from kvcompat.adapters.inputs import LAST_LOGITS, NEUTRAL
from kvcompat.adapters.native import map_tensors
from kvcompat.adapters.upstream import Inputs
from kvcompat.caches.base import Cache
from kvcompat.caches.context import ForwardContext
from kvcompat.compression.scorers import kvzip
from kvcompat.errors import CacheError
from kvcompat.storage.layer import LayerStore


def _embedded(context: ForwardContext, ids: Tensor) -> Tensor:
    embeddings: Tensor = context.model.get_input_embeddings()(ids)
    return embeddings


def remember_tokens(store: LayerStore, context: ForwardContext) -> None:
    """Keep the step's tokens, as (rows, 1, tokens, 1) ids or, once any came as such, as embeddings."""
    tokens, earlier = context.tokens, store.scorer_state.get("inputs")
    if earlier is not None and tokens.is_floating_point() and not earlier.is_floating_point():
        store.scorer_state = {**store.scorer_state, "inputs": _embedded(context, earlier[..., 0]).detach()}
    elif earlier is not None and earlier.is_floating_point() and not tokens.is_floating_point():
        tokens = _embedded(context, tokens)
    store.remember("inputs", tokens[:, None] if tokens.is_floating_point() else tokens[:, None, :, None])


def scores(
    stores: list[LayerStore], context: ForwardContext, non_pad_mask: Tensor | None, prompts: kvzip.Prompts
) -> list[Tensor]:
    """For each of `stores`, the (rows, kv_heads, tokens) scores of its tail."""
    tails = [store.tail.read()[0] for store in stores]
    peaks = [keys.new_zeros(keys.shape[:3], dtype=torch.float32) for keys in tails]
    del tails  # so that the repetition may append in place
    for row, tokens in enumerate(stores[0].scorer_state["inputs"][:, 0]):
        alone = cast(Cache, context.cache)._copied(LayerStore.fork)
        alone.kv_state.is_scratch = True
        if alone.kv_state.rows > 1:
            alone.batch_select_indices([row])
        mask = torch.ones(stores[0].seen, dtype=torch.bool) if non_pad_mask is None else non_pad_mask[row].cpu()
        slots = mask[stores[0].tail.offset :].nonzero()[:, 0]
        for prompt, fed, scored in kvzip.chunks(len(slots), prompts) if len(slots) else ():
            inputs = _inputs(context, row, mask, prompt, tokens[slots[fed]])
            for layer, peak in zip(peaks, _repeat(alone, context, inputs, mask, slots[scored]), strict=True):
                layer[row][:, slots[scored]] = peak
        for layer in peaks:
            layer[row][:, slots] = kvzip.balanced(layer[row][:, slots])
    return peaks


def _inputs(context: ForwardContext, row: int, mask: Tensor, prompt: list[int], text: Tensor) -> Inputs:
    """The arguments that feed `prompt` and `text` after one row of the step."""
    config, device, (parameters, _, _, prefix) = context.model.config, text.device, context.signature
    ids = torch.tensor(prompt, dtype=torch.long, device=device)
    embedded = text.is_floating_point()
    tokens = torch.cat([_embedded(context, ids), text] if embedded else [ids, text[:, 0]])[None]
    count, inputs = tokens.shape[1], {}
    if prefix:
        names = [name for name in context.inputs.keys() - NEUTRAL - {"cache_position"} if not name.startswith(prefix)]
        inputs = map_tensors({name: context.inputs[name] for name in names}, lambda each: each[row : row + 1])
    inputs |= {prefix + ("inputs_embeds" if embedded else "input_ids"): tokens, "use_cache": True}
    inputs[f"{prefix}attention_mask"] = torch.cat([mask, mask.new_ones(count)])[None].long().to(device)
    inputs |= {name: 1 for name in LAST_LOGITS if name in parameters}
    if f"{prefix}position_ids" in parameters:  # do not run past the last position, or rescale the others
        last = min(plan.last_position(config), max(plan.stable_positions(config), len(mask)))
        start = int(max(min(int(mask.sum()), last - count), 0))
        inputs[f"{prefix}position_ids"] = torch.arange(start, start + count, device=device)[None]
    elif len(mask) + count > plan.learned_positions(context.model):
        raise CacheError("kvzip has the model repeat the text, and this one has too few positions; use another method")
    return inputs


def _repeat(cache: Cache, context: ForwardContext, inputs: Inputs, mask: Tensor, scored: Tensor) -> list[Tensor]:
    """Run a one-row cache on `inputs`, and return each layer's scores for the slots `scored` of its tail."""
    state, seen, peaks = cache.kv_state, cache.get_seq_length(), {}

    def score(index: int, store: LayerStore, call: AttentionCall, transformed: Tensor | None) -> None:
        tail = store.tail.read()[0][0] if transformed is None else transformed[0, :, store.tail.offset :]
        sinks, queries = _sinks(store, mask, scored, transformed), call.query[0]
        peak = kvzip.peak_attention(queries, sinks, tail[:, scored], tail[:, -queries.shape[1] :], call.scale)
        peaks[index] = peak if transformed is None else peak.amax(0, keepdim=True)

    state.query_hook = score
    if state.natives():
        with cache.temporary():
            context.run_model(inputs, cache)
    else:  # this keeps the room that the first repetition made
        context.run_model(inputs, cache)
        cache.truncate(seen)
    return [peaks[index] for index in sorted(peaks)]


def _sinks(store: LayerStore, mask: Tensor, scored: Tensor, transformed: Tensor | None) -> Tensor:
    """The keys of the first tokens that each head holds, unless they are among the `scored`."""
    if not store.spans:
        first = mask.nonzero()[: kvzip.SINKS, 0]
        keys = store.tail.read()[0] if transformed is None else transformed
        return keys[0][:, first[first < scored[0]]]
    keys, _, columns = store.spans[0].rectangle()
    order = (columns[0] < 0).int().argsort(stable=True)[:, : kvzip.SINKS]
    return (
        keys[0].take_along_dim(order[..., None], 1)
        if transformed is None
        else transformed[0][:, columns[0, 0, order[0]]]
    )
