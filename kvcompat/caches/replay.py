"""Have the model repeat the tokens in a compressed cache's tail, for kvzip to score them."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kvcompat.adapters import models, plan
from kvcompat.attention.request import NEUTRAL
from kvcompat.attention.seam import Call
from kvcompat.attention.step import Step
from kvcompat.compression.scorers import kvzip
from kvcompat.errors import CacheError
from kvcompat.storage.base import Rows
from kvcompat.storage.buffer import Buffer
from kvcompat.storage.evicting import Evicting


def _embedded(step: Step, ids: Tensor) -> Tensor:
    embeddings: Tensor = step.entry.model.get_input_embeddings()(ids)
    return embeddings


def note_inputs(store: Evicting, step: Step) -> None:
    """Keep the step's tokens, as (rows, 1, tokens, 1) ids or, once any came as such, as embeddings."""
    tokens = step.tokens
    earlier = store.notes["inputs"].view() if "inputs" in store.notes else None
    if earlier is not None and tokens.is_floating_point() and not earlier.is_floating_point():
        store.notes["inputs"] = Buffer(_embedded(step, earlier[..., 0]).detach())
    elif earlier is not None and earlier.is_floating_point() and not tokens.is_floating_point():
        tokens = _embedded(step, tokens)
    store.note("inputs", tokens[:, None] if tokens.is_floating_point() else tokens[:, None, :, None])


def scores(stores: list[Evicting], step: Step, real: Tensor | None, prompts: kvzip.Prompts) -> list[Tensor]:
    """For each of `stores`, the (rows, kv_heads, tokens) scores of its tail."""
    tails = [store.sides[0].view() for store in stores]
    peaks = [keys.new_zeros(keys.shape[:3], dtype=torch.float32) for keys in tails]
    for row, inputs in enumerate(stores[0].notes["inputs"].view()[:, 0]):
        alone = copy.copy(step.cache)
        assert alone is not None
        if alone._rows > 1:
            alone._select(Rows.of([row]))
        mask = torch.ones(stores[0].seen, dtype=torch.bool) if real is None else real[row].cpu()
        slots = mask[stores[0].offset :].nonzero()[:, 0]
        for prompt, fed, scored in kvzip.chunks(len(slots), prompts) if len(slots) else ():
            more = _inputs(step, row, mask, prompt, inputs[slots[fed]])
            for layer, peak in zip(peaks, _repeat(alone, step, more, mask, slots[scored]), strict=True):
                layer[row][:, slots[scored]] = peak
        for layer in peaks:
            layer[row][:, slots] = kvzip.balanced(layer[row][:, slots])
    return peaks


def _inputs(step: Step, row: int, mask: Tensor, prompt: list[int], text: Tensor) -> dict[str, Any]:
    """The arguments that feed `prompt` and `text` after one row of the step."""
    entry, device, prefix = step.entry, text.device, step.prefix
    ids = torch.tensor(prompt, dtype=torch.long, device=device)
    embedded = text.is_floating_point()
    tokens = torch.cat([_embedded(step, ids), text] if embedded else [ids, text[:, 0]])[None]
    count, inputs = tokens.shape[1], {}
    if prefix:
        source = {name: each for name, each in step.inputs.items() if not name.startswith(prefix)}
        source = {name: source[name] for name in source.keys() - NEUTRAL}
        inputs = tree_map_only(Tensor, lambda each: each[row : row + 1], source)
    inputs |= {prefix + ("inputs_embeds" if embedded else "input_ids"): tokens, "use_cache": True}
    inputs[f"{prefix}attention_mask"] = torch.cat([mask, mask.new_ones(count)])[None].long().to(device)
    inputs |= {name: 1 for name in models.LAST_LOGITS if name in entry.parameters}
    if f"{prefix}position_ids" in entry.parameters:  # do not run past the last position, or rescale the others
        last = min(plan.last_position(entry.config), max(plan.stable_positions(entry.config), len(mask)))
        start = int(max(min(int(mask.sum()), last - count), 0))
        inputs[f"{prefix}position_ids"] = torch.arange(start, start + count, device=device)[None]
    elif len(mask) + count > plan.learned_positions(entry.model):
        raise CacheError("kvzip has the model repeat the text, and this one has too few positions; use another method")
    return inputs


def _repeat(whole: Any, step: Step, inputs: dict[str, Any], mask: Tensor, scored: Tensor) -> list[Tensor]:
    """Run a one-row cache on `inputs`, and return each layer's scores for the slots `scored` of its tail."""
    cache, heard = whole.self_attention_cache if step.prefix else whole, {}

    def listen(index: int, store: Evicting, call: Call, reworked: Tensor | None) -> None:
        tail = store.sides[0].view()[0] if reworked is None else reworked[0, :, store.offset :]
        sinks, queries = _sinks(store, mask, scored, reworked), call.query[0]
        peak = kvzip.peak_attention(queries, sinks, tail[:, scored], tail[:, -queries.shape[1] :], call.scale)
        heard[index] = peak if reworked is None else peak.amax(0, keepdim=True)

    cache._listener = listen
    seen = cache.get_seq_length()
    if cache._foreign_layers():
        with whole.temporary():
            step.entry.step(inputs, whole, None)
    else:  # this keeps the room that the first repetition made
        step.entry.step(inputs, whole, None)
        whole.truncate(seen)
    return [heard[index] for index in sorted(heard)]


def _sinks(store: Evicting, mask: Tensor, scored: Tensor, reworked: Tensor | None) -> Tensor:
    """The keys of the first tokens that each head holds, unless they are among the `scored`."""
    if store.body is None:
        first = mask.nonzero()[: kvzip.SINKS, 0]
        keys: Tensor = store.sides[0].view() if reworked is None else reworked
        return keys[0][:, first[first < scored[0]]]
    body = store.segments()[0].padded()
    assert body.columns is not None
    order = (body.columns[0] < 0).int().argsort(stable=True)[:, : kvzip.SINKS]
    if reworked is None:
        return body.keys[0].take_along_dim(order[..., None], 1)
    return reworked[0][:, body.columns[0, 0, order[0]].long()]
