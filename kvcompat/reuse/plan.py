"""How much of a cache a prompt can start from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.reuse.codes import GIVEN, ID_BITS, UNKNOWN, first_column, is_embedding, is_media, last_column
from kvcompat.reuse.fingerprint import Fingerprint
from kvcompat.reuse.hashing import prefix_hash
from kvcompat.reuse.record import Record


class Reuse(NamedTuple):
    """What the last `generate` of an attached model did with the cache's contents: `cache.last_reuse`."""

    reused: int
    """How many of the prompt's first tokens came from the cache, in each row."""
    computed: int
    """How many of the prompt's tokens did not."""
    reason: str
    """Why no more were reused."""


class Prompt(NamedTuple):
    codes: Tensor
    """(rows, length)"""
    limit: int
    """The most that may be reused, since logits are wanted of the rest."""
    placeholders: Tensor
    """(rows, length): the tokens that stand for media."""
    has_media: bool
    """Whether the media come with the prompt, so that their tokens can be computed."""
    as_embeddings: Tensor | None = None
    """If the prompt is ids and the cache has embeddings: the codes that it would have as the embeddings of its ids."""


class Plan(NamedTuple):
    length: int
    rows: list[int]
    """The row of the cache that each row of the prompt continues."""
    reason: str
    required: int = 0
    """How many first columns the prompt stands for and could not compute. If `length` is less, it must be refused."""
    claimed: int = 0
    """How many first columns had contents of unknown origin, which are from now on taken for the prompt's."""


def _match(record: Record, cache_rows: int, prompt: Prompt) -> tuple[list[int], int, int]:
    """Each prompt's best row, the columns that all of them share with those, and how many of these they claim."""
    codes, folded, count = prompt.codes, record.folded, len(prompt.codes)
    held = record.codes().to(codes.device).expand(cache_rows, -1)
    wild, embedded = held == GIVEN, is_embedding(held)
    # Ids can stand for a soft prompt that was fed by hand, or for that of a conversation that they go on with.
    continued = not record.has_soft_prompt and embedded.any() and not embedded[:, -1].any()
    if (record.has_soft_prompt or continued) and prompt.as_embeddings is not None:
        wild = wild | embedded
    width = max(min(held.shape[1], codes.shape[1] - folded), 0)
    part, own_columns = held[:, :width], slice(folded, folded + width)
    left_out = is_media(part) & (not prompt.has_media)
    rows, matched, claims = [], record.length, []
    for index, own in enumerate(codes[:, own_columns]):
        same = ((part == own) & (own != UNKNOWN)) | (left_out & (own >= 0) & ((part ^ own) & ID_BITS == 0))
        if prompt.as_embeddings is not None:
            same |= part == prompt.as_embeddings[index, own_columns]
        lengths = folded + (same | wild[:, :width]).long().cumprod(1).sum(1)
        if record.folded_hash is not None:
            lengths *= (prefix_hash(codes[index, None, :folded], 0) == record.folded_hash.to(own.device))[:, 0]
        # Of equally long matches, that with more proof wins, and then the row in the same place.
        options = list(zip(lengths.tolist(), same.long().cumprod(1).sum(1).tolist(), strict=True))
        in_order = index * cache_rows // count
        rows.append(row := in_order if options[in_order] == max(options) else options.index(max(options)))
        matched = min(matched, options[row][0])
        claims.append(wild[row] & ~torch.nn.functional.pad(same[row], (0, held.shape[1] - width)))
    unproved = torch.stack(claims)
    if not unproved.any():
        return rows, matched, 0
    claimed = record.length if continued else folded + last_column(unproved)
    if matched < claimed and (continued or matched < codes.shape[1]):
        return rows, min(matched, folded + first_column(unproved)), 0
    return rows, matched, claimed


def _outside_blocks(length: int, blocks: list[tuple[int, int]]) -> int:
    for start, stop in sorted(blocks, reverse=True):
        length = start if start < length < stop else length
    return length


def _required(record: Record, prompt: Prompt, matched: int) -> int:
    """How many first columns the prompt stands for, and cannot compute."""
    required = _outside_blocks(
        min(record.pinned, matched), [each for each in record.blocks if each[1] <= record.pinned]
    )
    if prompt.has_media:
        return required
    if 0 < record.media_stop <= matched:
        required = max(required, record.media_stop)
    # Placeholders must never be computed as text, where the cache has had their media or may have.
    codes, placeholders = record.codes().to(prompt.codes.device), prompt.placeholders
    unknown = (codes == UNKNOWN).any(0)[: max(placeholders.shape[1] - record.folded, 0)]
    hidden = placeholders[:, record.folded : record.folded + len(unknown)] & unknown
    if record.media_stop > matched or hidden.any():
        required = max(required, last_column(placeholders[:, : record.length]))
    return required


def plan(
    record: Record,
    cache_rows: int,
    prompt: Prompt,
    fingerprint: Fingerprint,
    why_no_reuse: str | None,
    rollback_error: Callable[[int], str | None],
) -> Plan:
    """With `why_no_reuse` the model must compute all that it can. `rollback_error` tells if a length can be cut to."""
    if not record.length:
        return Plan(0, [], why_no_reuse or "the cache was empty")
    rows, matched, claimed = _match(record, cache_rows, prompt)
    required = max(_required(record, prompt, matched), min(claimed, prompt.limit))
    required = min(required, prompt.limit) if required <= min(record.pinned, matched) else required
    if claimed > (length := prompt.codes.shape[1]):
        return Plan(0, [], f"it holds {claimed} tokens of unknown origin, and the prompt has only {length}", claimed)
    if matched == record.length:
        why = "the cache held no more"
    elif matched >= record.folded and (record.codes()[:, matched - record.folded] == UNKNOWN).any():
        why = f"the cache's tokens from {matched} on were not computed by an attached model from a 2-D mask"
    else:
        why = f"the prompt differs from the cache's tokens at token {matched}"
    limits = [(matched, why), (prompt.limit, "the prompt's last token is always computed, for its logits")]
    if record.fingerprint is not None and (change := fingerprint.difference(record.fingerprint)):
        limits.insert(0, (record.trusted, f"the cache was computed under another state of {change}"))
    if why_no_reuse and not required:
        limits.insert(0, (record.trusted, why_no_reuse))
    unverified = "were computed one at a time, in training mode or under other conditions"
    limits.append((record.unverified_from, f"the cache's tokens from {record.unverified_from} on {unverified}"))
    is_edited = record.pinned and (0, record.pinned) not in record.blocks  # perhaps by moving its rows
    if is_edited and rows != [each * cache_rows // len(rows) for each in range(len(rows))]:
        limits.append((0, "the prompts are not in the order of the rows that were edited"))
    length, reason = min(limits, key=lambda limit: limit[0])
    blocks = [block for block in record.blocks if block[0] >= required or block[1] <= required]
    if prompt.has_media:  # which can be computed all together or not at all
        media = is_media(prompt.codes) | prompt.placeholders
        blocks.append((first_column(media), last_column(media)))
    elif record.media_stop > matched:
        blocks.append((record.folded + first_column(is_media(record.codes())), record.media_stop))
    if (whole := _outside_blocks(length, blocks)) < length:
        length, reason = whole, f"the tokens from {whole} on hold only together with later ones"
    if length and (error := rollback_error(length)):
        length, reason = 0, f"the cache cannot roll back to {length} tokens: {error}"
    return Plan(length, rows, reason, required, min(claimed, length))
