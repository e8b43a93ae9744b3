"""A *code* is a 64-bit number for all the input that went into one column of one row.

For plain text it is the token's id. Token types, unusual positions, other options and media are hashed into its upper
bits, and an embedding is its hash. Two columns have the same keys if their codes, and all earlier ones, are equal.
"""

import torch
from torch import Tensor

from kvcompat.adapters.inputs import TOKEN_TYPES, new_tokens, options_in
from kvcompat.adapters.native import map_tensors, tensors_in
from kvcompat.adapters.upstream import Inputs
from kvcompat.reuse.hashing import scrambled, tensor_digest, text_digest, vector_hashes

PAD = -1
UNKNOWN = -2
"""A token that a model computed out of our sight. It matches nothing, so it is computed again."""
GIVEN = -3
"""A token whose keys the user put in. As in transformers, it stands for what the next prompt has in its column."""
ID_BITS = 2**24 - 1
MEDIA = 2**24
"""Set in the code of a token that stands for a part of an image or of other media."""
_TAG_BITS = (2**63 - 1) & ~(ID_BITS | MEDIA)


def is_embedding(codes: Tensor) -> Tensor:
    return codes < GIVEN


def is_media(codes: Tensor) -> Tensor:
    return (codes >= 0) & (codes & MEDIA != 0)


def last_column(marked: Tensor) -> int:
    """The column after the last that is marked in any row of a (rows, columns) mask; 0 if there is none."""
    columns = marked.any(0).nonzero()
    return int(columns[-1]) + 1 if len(columns) else 0


def first_column(marked: Tensor) -> int:
    """The first column that is marked in any row; the number of columns if there is none."""
    return int((marked.any(0).cumsum(0) == 0).sum())


def left_padding(codes: Tensor) -> Tensor:
    """(rows,): how many columns of padding each row starts with."""
    return (codes == PAD).cumprod(1).sum(1)


def is_placeholder(ids: Tensor, placeholders: list[int]) -> Tensor:
    return torch.isin(ids, torch.tensor(placeholders, dtype=ids.dtype, device=ids.device))


def has_contents(media: Inputs, placeholders: list[int]) -> bool:
    """Whether these are media, and not just the sizes of images that have been left out."""
    return any(tensor.is_floating_point() or not placeholders for tensor in tensors_in(media))


def _number(facts: object) -> int:
    return int(text_digest(facts)[:15], 16)


def encode(
    inputs: Inputs,
    start: int,
    mask: Tensor | None,
    positions: Tensor | None,
    media: Inputs,
    placeholders: list[int],
    copies: int = 1,
) -> Tensor:
    """The (rows, tokens) codes of a step that begins at the column `start`.

    `mask` is the padding mask, which ends with the step's tokens. `positions` are None if they are the usual ones,
    which count real tokens. `media` are those of the rows before each was repeated `copies` times.
    """
    tokens = new_tokens(inputs)
    assert tokens is not None
    rows, count, device = len(tokens), tokens.shape[1], tokens.device
    codes = vector_hashes(tokens) if tokens.ndim == 3 else tokens.long()
    with_media = tokens.ndim == 2 and has_contents(media, placeholders)
    marked = is_placeholder(codes, placeholders) if tokens.ndim == 2 else torch.zeros_like(codes, dtype=torch.bool)
    tags = torch.full_like(codes, _number(sorted(options.items())) if (options := options_in(inputs)) else 0)
    for name in TOKEN_TYPES:
        if isinstance(types := inputs.get(name), Tensor):
            types = types[:, -count:].to(device).long()
            # A multimodal model marks its placeholders with them. Others add an embedding, even for type 0.
            says_more = (types != 0) & ~marked if placeholders else torch.ones_like(marked)
            tags = tags + scrambled(types + _number(name)) * says_more
    if positions is not None:
        columns = torch.arange(start, start + count, device=device)
        usual = columns if mask is None else (mask.to(device) != 0).cumsum(1)[:, -count:] - 1
        for axis, each in enumerate(positions.to(device).long().reshape(-1, *positions.shape[-2:])):
            tags = tags + scrambled(each + (axis + 1 << 32)) * ((each != usual) | (positions.ndim == 3))
    if has_contents(media, placeholders):
        marked = marked if marked.any() else ~marked
        contents = _number(sorted(map_tensors(media, tensor_digest).items()))
        row = torch.arange(rows, device=device)[:, None] // copies
        tags = tags + scrambled(torch.arange(count, device=device) + (row << 32) + contents) * marked
    if tokens.ndim == 3:
        codes = ((codes + tags) | -(2**63)) & ~(2**62)
    else:
        codes = (codes ^ (tags & _TAG_BITS)) | marked * (MEDIA * with_media)
    return codes if mask is None else codes.masked_fill(mask[:, -count:].to(device) == 0, PAD)


def common_start(codes: Tensor) -> Tensor:
    """The codes that all rows start with after their left padding, short of the last token of any."""
    pads = left_padding(codes)
    columns = torch.arange(max(codes.shape[1] - int(pads.max()) - 1, 0), device=codes.device)
    starts = codes.take_along_dim(pads[:, None] + columns, 1)
    return starts[0, : first_column((starts != starts[0]) | (starts == PAD))]
