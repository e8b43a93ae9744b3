"""The first forward pass of `generate`, without the work that its rows have in common, and without their padding."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kvcompat.adapters import models, plan
from kvcompat.attention.history import PAD, History, codes_of
from kvcompat.attention.request import NEUTRAL, PER_TOKEN, Request, common_tokens, other_inputs
from kvcompat.attention.step import Managed, new_tokens
from kvcompat.storage.buffer import Buffer
from kvcompat.storage.growing import WORTH_SHARING, Growing
from kvcompat.storage.shared import Shift

Inputs = dict[str, Any]

ROW_COST = {"cpu": 48}
"""A forward pass for one more row costs about as much as this many tokens, by device."""
ACCELERATOR_ROW_COST = 1024


def prefill(request: Request, cache: Managed, inputs: Inputs, tokens: Tensor) -> Any:
    drafts = cache.get_seq_length() + tokens.shape[1] - request.length
    if drafts > 0 and cache._marks_prompt:
        return _before_drafts(request, cache, inputs, drafts)
    copies = len(tokens) // request.rows
    once = _without_copies(inputs, request.rows, copies)
    if once is None:
        if cache._rows == request.rows > 1:
            cache.batch_repeat_interleave(copies)
        return request.entry.step(inputs, cache, request)
    output = _by_rows(request, cache, once) if _is_plain(request, cache, once) else None
    if output is None:
        output = request.entry.step(once, cache, request)
    if copies > 1:
        for name, value in list(output.items()):
            if name not in models.CACHE_NAMES:
                output[name] = tree_map_only(Tensor, lambda each: _repeated(each, copies), value)
        if cache.get_seq_length() >= request.length:
            cache.batch_repeat_interleave(copies)
    return output


def _before_drafts(request: Request, cache: Managed, inputs: Inputs, drafts: int) -> Any:
    """Assisted decoding feeds its first drafts along with the prompt. Feed them after it."""
    prompt, rest = dict(inputs), dict(inputs)
    for name in ("input_ids", "position_ids", "cache_position", "attention_mask"):
        if isinstance(tensor := inputs.get(name), Tensor):
            prompt[name], rest[name] = tensor[..., :-drafts], tensor if "mask" in name else tensor[..., -drafts:]
    first, output = request.entry.step(prompt, cache, request), request.entry.step(rest, cache, request)
    output["logits"] = torch.cat([first.logits[:, -1:], output.logits], 1)
    return output


def _repeated(tensor: Tensor, copies: int) -> Tensor:
    return tensor.repeat_interleave(copies, 0) if tensor.ndim else tensor


def _without_copies(inputs: Inputs, rows: int, copies: int) -> Inputs | None:
    """The inputs with one row for each prompt, if the other rows are known to be copies."""
    if copies == 1:
        return inputs
    if other_inputs(inputs) - PER_TOKEN or inputs.get("output_router_logits") or not inputs.get("return_dict"):
        return None
    batched = {name: value for name, value in inputs.items() if name not in NEUTRAL}
    tensors = [each for each in tree_leaves(batched) if isinstance(each, Tensor) and each.ndim and len(each) > 1]
    if not all(len(each) == rows * copies and torch.equal(_repeated(each[::copies], copies), each) for each in tensors):
        return None
    return {**inputs, **tree_map_only(Tensor, lambda each: each[::copies] if each.ndim else each, batched)}


def _is_plain(request: Request, cache: Managed, inputs: Inputs) -> bool:
    """Whether these are whole prompts of token ids, of which only the last logits are wanted."""
    tokens, positions, config = new_tokens(inputs), inputs.get("position_ids"), request.entry.config
    wanted = ("output_attentions", "output_hidden_states", "output_router_logits")
    return (
        (cache._stackable or request.context is not None)
        and request.rows > 1
        and not request.others
        and other_inputs(inputs) == {"position_ids"}
        and tokens is not None
        and tokens.shape == (request.rows, request.length)
        and isinstance(positions, Tensor)
        and positions.shape == tokens.shape
        and getattr(inputs.get("attention_mask"), "ndim", 2) == 2
        and bool(inputs.get("return_dict"))
        and not any(inputs.get(name) or getattr(config, name, False) for name in wanted)
        and request.length <= plan.stable_positions(config)
        and not plan.cuts_its_masks(config)
    )


def _by_rows(request: Request, cache: Managed, inputs: Inputs) -> Any:
    """None if the batch is best computed as it is."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    prompts = codes_of(ids, mask)
    pads = (prompts == PAD).sum(1)
    left_padded = torch.equal(prompts == PAD, torch.arange(request.length, device=ids.device) < pads[:, None])
    if not left_padded or int(pads.max()) == request.length:
        return None
    common, padding = common_tokens(prompts), int(pads.sum())
    worth_sharing = request.context is not None or len(common) * (request.rows - 1) >= WORTH_SHARING
    if worth_sharing and not (padding and plan.has_local_attention(request.entry.config)):
        output = _after_common(request, cache, inputs, common, pads)
    elif cache._stackable and padding > request.rows * ROW_COST.get(ids.device.type, ACCELERATOR_ROW_COST):
        output = _row_by_row(request, cache, inputs, pads.tolist())
    else:
        return None
    cache._history = history = History()
    history.identity = request.identity
    history.add(prompts)
    return output


def _part(request: Request, cache: Managed, inputs: Inputs, ids: Tensor, mask: Tensor | None = None) -> Any:
    """Feed the next `ids`, with the options of the whole call."""
    seen = cache.get_seq_length()
    columns = torch.arange(seen, seen + ids.shape[1], device=ids.device)
    positions = columns[None] if mask is None else (mask.cumsum(1) - 1)[:, seen:]
    inputs = {**inputs, "input_ids": ids, "attention_mask": mask, "position_ids": positions.expand_as(ids)}
    if inputs.get("cache_position") is not None:
        inputs["cache_position"] = columns
    return request.entry.step(inputs, cache, request)


def _after_common(request: Request, cache: Managed, inputs: Inputs, common: Tensor, pads: Tensor) -> Any:
    """Compute the common tokens once. Each row's padding then comes after them, which attention cannot tell."""
    if request.context is not None:
        cache.restore(request.context)
        request.context = None
    if len(common) > cache.get_seq_length():
        _part(request, cache, inputs, common[None, cache.get_seq_length() :])
    real = torch.arange(request.length, device=pads.device) >= len(common) + pads[:, None]
    real[:, : len(common)] = True
    stores = [store for store in cache._stores() if isinstance(store, Growing)]
    for store in stores:
        store.share()
    output = _part(request, cache, inputs, inputs["input_ids"][:, len(common) :], real.long() if pads.any() else None)
    for store in stores:
        store.shift = Shift(pads, len(common)) if pads.any() else None
    return output


def _row_by_row(request: Request, cache: Managed, inputs: Inputs, pads: list[int]) -> Any:
    parts, logits = [cache._fresh() for _ in pads], []
    for part, ids, pad in zip(parts, inputs["input_ids"], pads, strict=True):
        output = _part(request, part, inputs, ids[None, pad:])
        logits.append(output.logits[:, -1:].clone())
    for index, stores in enumerate(zip(*(part._stores() for part in parts), strict=True)):
        rows = [store.sides for store in stores if isinstance(store, Growing) and store.rows]
        if rows:
            cache.append_new_layers(index)
            whole = cache._stores()[index]
            assert isinstance(whole, Growing)
            whole.sides = (
                _stacked([row[0] for row in rows], request.length),
                _stacked([row[1] for row in rows], request.length),
            )
        for store in stores:
            store.reset()
    output["logits"] = torch.cat(logits)
    output[next(name for name in output if name in models.CACHE_NAMES)] = cache
    return output


def _stacked(rows: list[Buffer], length: int) -> Buffer:
    stack = Buffer()
    stack.append(torch.cat([torch.nn.functional.pad(row.view(), (0, 0, length - row.length, 0)) for row in rows]))
    return stack
