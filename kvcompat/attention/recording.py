"""Write down, after a forward pass, which tokens went into the cache."""

import torch
from torch import Tensor

from kvcompat.attention.history import UNKNOWN, History, codes_of
from kvcompat.attention.request import PER_TOKEN, other_inputs
from kvcompat.attention.step import Step


def record(step: Step, history: History, seen: int, given: dict[str, object]) -> None:
    """`given` are the inputs as the caller gave them, and `seen` is the cache's length after the step."""
    ids, tokens = given.get("input_ids"), seen - history.length
    if tokens <= 0:
        return
    if not isinstance(ids, Tensor) or ids.shape[1:] != (tokens,) or step.entry.model.training:
        history.mark(UNKNOWN, tokens)
        return
    request, mask = step.request, given.get("attention_mask")
    if request is not None and request.length:
        others, identity = set(request.others), request.identity
        if seen > request.length:  # what `generate` chose is never padding
            mask, others = None, others & PER_TOKEN
        elif not isinstance(mask, Tensor) or mask.ndim != 2:
            mask = request.mask if request.mask is None else request.mask[:, :seen]
            if mask is not None and len(mask) != len(ids):
                mask = mask.repeat_interleave(len(ids) // len(mask), 0)
    elif tokens == 1:  # identifying the model would cost a decoding loop more than reusing its tokens could save
        history.mark(UNKNOWN, tokens)
        return
    else:
        others, identity = other_inputs(given), step.entry.attachment.identity()
        if _is_ordinary(history, mask, given.get("position_ids"), seen, step):
            others.discard("position_ids")
        else:
            others.add("position_ids")
    same_model = identity is not None and (history.identity is None or identity.matches(history.identity))
    media = others - PER_TOKEN
    if not same_model or (others & PER_TOKEN and not media):
        history.mark(UNKNOWN, tokens)
        return
    history.identity = identity
    history.add(codes_of(ids, mask[:, -tokens:] if isinstance(mask, Tensor) else None))
    if media:
        history.media = seen
        for module in step.entry.attachment.offset_keepers:
            offsets = module.rope_deltas
            fits = isinstance(offsets, Tensor) and len(ids) % len(offsets) == 0
            history.offsets = offsets.repeat_interleave(len(ids) // len(offsets), 0) if fits else None


def _is_ordinary(history: History, mask: object, positions: object, seen: int, step: Step) -> bool:
    """Whether the mask and positions are those that `generate` would use for the same tokens."""
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape[1:] != (seen,)):
        return False
    if not history.agrees_with(mask):
        return False
    if "position_ids" not in step.entry.parameters or (mask is None and positions is None):
        return True
    columns = torch.arange(history.length, seen)
    real = torch.ones(1, seen, dtype=torch.bool) if mask is None else mask.cpu() != 0
    used = positions.cpu() if isinstance(positions, Tensor) else columns[None]
    expected = (real.cumsum(1) - 1)[:, history.length :]
    return used.ndim == 2 and bool(((used == expected) | ~real[:, history.length :]).all())
