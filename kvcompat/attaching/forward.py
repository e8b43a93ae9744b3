"""A call of `forward` by hand: check that the cache is this model's, run the pass, and record its tokens."""

import torch
from torch import Tensor

from kvcompat.adapters.inputs import media_in, new_tokens
from kvcompat.adapters.upstream import Inputs, Output
from kvcompat.attaching.attachment import AttachedModel
from kvcompat.attaching.step import Runner
from kvcompat.caches.base import Cache
from kvcompat.errors import CacheError
from kvcompat.reuse import codes, fingerprint
from kvcompat.reuse.fingerprint import Fingerprint
from kvcompat.reuse.record import NEVER, Record
from kvcompat.storage.tensors import for_rows


def forward(runner: Runner, inputs: Inputs, cache: Cache) -> Output:
    attached, state = runner.attached, cache.kv_state
    tokens, seen = new_tokens(inputs, attached.attachment.signature.prefix), cache.get_seq_length()
    several = tokens is None or tokens.shape[1] > 1
    record, model = state.synced_record(seen, look_for_writes=several), None
    # Reading every weight would double the time of a decoding step, so such tokens are recorded but never reused.
    if not attached.model.training and (several or record.watch is not attached.watch):
        model = checked_fingerprint(attached, cache, record)
    if tokens is not None and state.is_stacked:
        inputs = _with_padding(attached, record, inputs, tokens)
    if tokens is not None and attached.watch.offset_keepers:
        inputs = _with_offsets(attached, record, inputs, tokens)
    try:
        output = runner.run(inputs, cache)
    except BaseException:
        state.record = state.record.truncated(cache.get_seq_length())
        raise
    record, stop = state.record, cache.get_seq_length()
    start, record.watch = record.length, attached.watch
    record.note_model(model)
    if tokens is None or attached.attachment.signature.prefix or start + tokens.shape[1] != stop:
        record.mark(codes.UNKNOWN, max(stop - start, 0))
        return output
    new = step_codes(attached, record, inputs, inputs.get("attention_mask"), careful=model is not None)
    record.add(new, cache.kv_policy.record_limit)
    record.has_soft_prompt |= tokens.ndim == 3
    note_pass(runner, record, start, new if media_in(inputs) else None, len(tokens))
    return output


def checked_fingerprint(attached: AttachedModel, cache: Cache, record: Record) -> Fingerprint:
    """Refuse to continue keys that another model computed."""
    cache.kv_state.check_loaded_shape(attached.model.config, with_heads=True)
    current = fingerprint.take(attached.model, attached.watch.inspection, record.fingerprint)
    earlier = record.fingerprint if record.length > record.trusted else None
    if earlier is not None and (change := current.model_difference(earlier)):
        raise CacheError(
            f"the cache was computed under another state of {change}; reset() it, or call cache.trust() if you mean "
            "to continue it with this model"
        )
    return current


def step_codes(attached: AttachedModel, record: Record, inputs: Inputs, mask: object, careful: bool = True) -> Tensor:
    """The codes of the tokens that follow `record`. Unless `careful`, their mask and positions are taken as usual."""
    tokens = new_tokens(inputs)
    assert tokens is not None
    start, count, positions = record.length, tokens.shape[1], inputs.get("position_ids")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape[1:] != (start + count,)):
        return torch.full((1, count), codes.UNKNOWN)
    if careful and not record.agrees_with(mask):
        return torch.full((1, count), codes.UNKNOWN)
    if positions is None and "position_ids" in attached.attachment.signature.parameters:
        columns = inputs.get("cache_position")
        if not attached.watch.offset_keepers:  # which count positions from the mask
            positions = (torch.arange(start, start + count) if columns is None else columns)[None]
    return codes.encode(inputs, start, mask, positions if careful else None, media_in(inputs), attached.placeholders)


def note_pass(runner: Runner, record: Record, start: int, media_codes: Tensor | None, rows: int) -> None:
    """Record what a pass from the column `start` has shown: which tokens see later ones, and what media did."""
    media_stop = 0 if media_codes is None else codes.last_column(codes.is_media(media_codes))
    if media_stop:
        record.media_stop = start + media_stop
    block = runner.lookahead or ((start, record.length) if media_stop and not runner.saw_mask else None)
    if block is not None:  # one that runs to the end of its pass might have gone on in a longer text
        record.blocks += ((block[0], block[1] if block[1] < record.length else NEVER),)
    for module in runner.attached.watch.offset_keepers if media_stop or not start else ():
        offsets = vars(module)["rope_deltas"] if media_stop else torch.zeros(1, 1, dtype=torch.long)
        record.offsets = for_rows(offsets, rows) if isinstance(offsets, Tensor) and not rows % len(offsets) else None


def set_offsets(attached: AttachedModel, offsets: Tensor | None, device: torch.device) -> None:
    for module in attached.watch.offset_keepers:
        vars(module)["rope_deltas"] = None if offsets is None else offsets.to(device)


def _with_padding(attached: AttachedModel, record: Record, inputs: Inputs, tokens: Tensor) -> Inputs:
    """The mask and positions of stacked rows, each of which counts from its own first token, unless they are given."""
    count, mask = tokens.shape[1], inputs.get("attention_mask")
    if mask is None and record.folded:
        raise CacheError("the rows of this stacked cache are padded on the left; pass their attention_mask")
    if mask is None:
        held = (record.codes() != codes.PAD).to(tokens.device).long().expand(len(tokens), -1)
        mask = torch.nn.functional.pad(held, (0, count), value=1)
    counts = "position_ids" in attached.attachment.signature.parameters and not attached.watch.offset_keepers
    if counts and inputs.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2:
        inputs = {**inputs, "position_ids": (mask.long().cumsum(1)[:, -count:] - 1).clamp(min=0)}
    return {**inputs, "attention_mask": mask}


def _with_offsets(attached: AttachedModel, record: Record, inputs: Inputs, tokens: Tensor) -> Inputs:
    """Qwen2-VL and its kin shift positions by their last images, whichever cache those went to."""
    if inputs.get("position_ids") is not None:
        return inputs
    if record.length and (media_in(inputs) or (record.media_stop and record.offsets is None)):
        raise CacheError(
            "this model can work out the positions of images only in a pass that starts the text; pass position_ids, "
            "use generate, or reset() the cache and feed the whole text"
        )
    if record.offsets is not None or not record.length:
        set_offsets(attached, record.offsets, tokens.device)
    if not record.length:
        return inputs
    count, mask = tokens.shape[1], inputs.get("attention_mask")
    columns = torch.arange(record.length, record.length + count, device=tokens.device)
    text = mask.long().cumsum(1)[:, -count:] - 1 if isinstance(mask, Tensor) and mask.ndim == 2 else columns[None]
    if record.offsets is None:
        return inputs
    return {**inputs, "position_ids": (text + record.offsets.to(text.device)).expand(3, len(tokens), count)}
