"""Have the model repeat the tokens in a compressed cache's tail, to score them and to sample its queries."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kvcompat.adapters import plan
from kvcompat.adapters.attention import AttentionCall
from kvcompat.adapters.inputs import LAST_LOGITS, NEUTRAL
from kvcompat.adapters.native import map_tensors
from kvcompat.adapters.shards import Shards
from kvcompat.adapters.upstream import Inputs
from kvcompat.caches.base import Cache
from kvcompat.caches.context import ForwardContext
from kvcompat.compression import matching
from kvcompat.compression.encoding import References
from kvcompat.compression.scorers import consensus, kvzip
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


class Repetition(NamedTuple):
    """What the model showed while it repeated the tail. Each list has an item for each layer."""

    scores: list[Tensor]
    """(rows, kv_heads, tokens)"""
    references: list[list[References | None]]
    """For each row; None if it is not to be refitted."""


def repeat(
    stores: list[LayerStore],
    context: ForwardContext,
    non_pad_mask: Tensor | None,
    prompts: kvzip.Prompts,
    targets: list[int | None],
    refits: bool,
    shards: Shards,
) -> Repetition:
    """Repeat each row that has a target, on its own. `refits` is that of the method."""
    tails = [store.tail.read()[0] for store in stores]
    peaks = [keys.new_zeros(keys.shape[:3], dtype=torch.float32) for keys in tails]
    del tails  # so that the repetition may append in place
    result = Repetition(peaks, [[None] * stores[0].rows for _ in stores])
    for row, target in enumerate(targets):
        mask = torch.ones(stores[0].seen, dtype=torch.bool) if non_pad_mask is None else non_pad_mask[row].cpu()
        slots = mask[stores[0].tail.offset :].nonzero()[:, 0]
        if target is None or not len(slots):
            continue
        alone = cast(Cache, context.cache)._copied(LayerStore.fork)
        alone.kv_state.is_scratch = True
        if alone.kv_state.rows > 1:
            alone.batch_select_indices([row])
        tokens, chunks = stores[0].scorer_state["inputs"][row, 0], []
        share = target / int(mask.sum())
        sample = partial(matching.sample_queries, tokens=len(slots), share=share) if refits else None
        for prompt, fed, scored in kvzip.chunks(len(slots), prompts):
            inputs = _inputs(context, row, mask, prompt, tokens[slots[fed]])
            chunks.append(_repeat_chunk(alone, context, inputs, mask, slots[scored], sample))
        layers = list(zip(*chunks, strict=True))
        own = [torch.cat([peak for peak, _ in layer], 1) for layer in layers]
        for index, peak in enumerate(consensus.weighted(own, shards) if refits else own):
            peaks[index][row][:, slots] = kvzip.balanced(peak)
            if samples := [each for _, each in layers[index] if each is not None]:
                queries = torch.cat([each.queries for each in samples], 1)
                result.references[index][row] = References(queries, samples[0].scale)
    return result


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
        raise CacheError("this method has the model repeat the text, and it has too few positions; use another method")
    return inputs


def _repeat_chunk(
    cache: Cache,
    context: ForwardContext,
    inputs: Inputs,
    mask: Tensor,
    scored: Tensor,
    sample: Callable[[Tensor, int], Tensor] | None,
) -> list[tuple[Tensor, References | None]]:
    """Run a one-row cache on `inputs`, and return each layer's scores for the slots `scored` of its tail.

    With `sample`, also some of its queries. A layer whose keys the model transforms has none, as its queries do not
    meet the keys that are stored. Nor has one that later layers read too, as theirs are not seen.
    """
    state, seen = cache.kv_state, cache.get_seq_length()
    peaks: dict[int, tuple[Tensor, References | None]] = {}

    def score(index: int, store: LayerStore, call: AttentionCall, transformed: Tensor | None) -> None:
        tail = store.tail.read()[0][0] if transformed is None else transformed[0, :, store.tail.offset :]
        sinks, queries = _sinks(store, mask, scored, transformed), call.query[0]
        peak = kvzip.peak_attention(queries, sinks, tail[:, scored], tail[:, -queries.shape[1] :], call.scale)
        if transformed is not None:
            peaks[index] = peak.amax(0, keepdim=True), None
        elif sample is None:
            peaks[index] = peak, None
        else:
            peaks[index] = peak, References(sample(queries, len(tail)), call.scale)

    state.query_hook = score
    with cache.temporary() if state.natives() else nullcontext():
        context.run_model(inputs, cache)
        readers = Counter(index for _, index in state.readers)
    if not state.natives():  # unlike `temporary`, this keeps the room that the first repetition made
        cache.truncate(seen)
    return [peaks[index] if readers[index] == 1 else (peaks[index][0], None) for index in sorted(peaks)]


def _sinks(store: LayerStore, mask: Tensor, scored: Tensor, transformed: Tensor | None) -> Tensor:
    """The keys of the first tokens that each head holds, unless they are among the `scored`."""
    if not store.spans or not any(store.spans[0].lengths):  # the row may have had only padding so far
        first = mask.nonzero()[: kvzip.SINKS, 0]
        start = store.tail.offset
        keys = store.tail.read()[0] if transformed is None else transformed[:, :, start:]
        return keys[0][:, first[(first >= start) & (first < start + scored[0])] - start]
    keys, _, columns = store.spans[0].rectangle()
    order = (columns[0] < 0).int().argsort(stable=True)[:, : kvzip.SINKS]
    return (
        keys[0].take_along_dim(order[..., None], 1)
        if transformed is None
        else transformed[0][:, columns[0, 0, order[0]]]
    )
