"""Have the model repeat the tokens in a compressed cache's tail, for kvzip to score them."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcompat.adapters import models, plan
from kvcompat.attention.step import Step
from kvcompat.compression.scorers import kvzip
from kvcompat.storage.base import Rows
from kvcompat.storage.buffer import Buffer
from kvcompat.storage.evicting import Evicting

if TYPE_CHECKING:
    from kvcompat.caches.compressed import CompressedCache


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


def scores(
    cache: "CompressedCache", stores: list[Evicting], step: Step, real: Tensor | None, prompts: kvzip.Prompts
) -> list[Tensor]:
    """For each of `stores`, the (rows, kv_heads, tokens) scores of its tail."""
    tails = [store.sides[0].view() for store in stores]
    peaks = [keys.new_zeros(keys.shape[:3], dtype=torch.float32) for keys in tails]
    for row, inputs in enumerate(stores[0].notes["inputs"].view()[:, 0]):
        alone = copy.copy(cache)
        if cache._rows > 1:
            alone._select(Rows.of([row]))
        mask = torch.ones(stores[0].seen, dtype=torch.bool) if real is None else real[row].cpu()
        slots = mask[stores[0].offset :].nonzero()[:, 0]
        for prompt, fed, scored in kvzip.chunks(len(slots), prompts) if len(slots) else ():
            heard = _repeat(alone, step, mask, prompt, inputs[slots[fed]], slots[scored])
            for layer, peak in zip(peaks, heard, strict=True):
                layer[row][:, slots[scored]] = peak
    return peaks


def _repeat(
    cache: "CompressedCache", step: Step, mask: Tensor, prompt: list[int], text: Tensor, scored: Tensor
) -> list[Tensor]:
    """Feed `prompt` and `text` to a one-row cache, and return each layer's scores for the slots `scored` of its tail."""
    entry, device = step.entry, text.device
    ids = torch.tensor(prompt, dtype=torch.long, device=device)
    embedded = text.is_floating_point()
    tokens = torch.cat([_embedded(step, ids), text] if embedded else [ids, text[:, 0]])[None]
    count, heard = tokens.shape[1], {}
    inputs: dict[str, Any] = {"inputs_embeds" if embedded else "input_ids": tokens, "use_cache": True}
    inputs["attention_mask"] = torch.cat([mask, mask.new_ones(count)])[None].long().to(device)
    inputs |= {name: 1 for name in models.LAST_LOGITS if name in entry.parameters}
    if "position_ids" in entry.parameters:  # a repetition must not run past the last position, or rescale the others
        last = min(plan.last_position(entry.config), max(plan.stable_positions(entry.config), len(mask)))
        start = int(max(min(int(mask.sum()), last - count), 0))
        inputs["position_ids"] = torch.arange(start, start + count, device=device)[None]
    first = mask.nonzero()[: kvzip.SINKS, 0]

    def listen(index: int, store: Evicting, queries: Tensor, scale: float) -> None:
        tail = store.sides[0].view()[0]
        if store.body is None:
            sinks = tail[:, first[first < scored[0]]]
        else:
            body = store.segments()[0].padded()
            assert body.columns is not None
            order = (body.columns[0] < 0).int().argsort(stable=True)[:, : kvzip.SINKS, None]
            sinks = body.keys[0].take_along_dim(order, 1)
        heard[index] = kvzip.peak_attention(queries[0], sinks, tail[:, scored], tail[:, -count:], scale)

    cache._listener = listen
    seen = cache.get_seq_length()
    if cache._foreign_layers():
        with cache.temporary():
            entry.step(inputs, cache, None)
    else:  # this keeps the room that the first repetition made
        entry.step(inputs, cache, None)
        cache.truncate(seen)
    return [heard[index] for index in sorted(heard)]
