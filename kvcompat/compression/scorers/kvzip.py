"""KVzip (Kim et al. 2025, arXiv:2505.23416): the most attention that a key gets while the model repeats the context.

The context is repeated a chunk at a time, and each chunk's keys are scored by the queries of its own repetition.
Two things differ from the paper, and recall more in small models: the chunks are shorter, and the heads are `balanced`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcompat.compression.evidence import Evidence, protect

CHUNK = 128
SINKS = 4
CUE = 8
"""How many tokens of the previous chunk tell the model where to go on."""
_BLOCK = 128


class Prompts(NamedTuple):
    """Token ids. Without a tokenizer they are empty, and the model sees only that the text starts again."""

    first: list[int]
    later: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> "Prompts":
        texts = "\n\nRepeat the previous context exactly.\n\n", "\n\nRepeat the previous context, starting with:\n\n"
        return cls(*([] if tokenizer is None else tokenizer.encode(text, add_special_tokens=False) for text in texts))


def chunks(tokens: int, prompts: Prompts) -> Iterator[tuple[list[int], slice, slice]]:
    """For each chunk: its prompt, the tokens to feed after the prompt, and the tokens to score."""
    size = -(-tokens // -(-tokens // CHUNK))
    for start in range(0, tokens, size):
        stop = min(start + size, tokens)
        yield prompts.later if start else prompts.first, slice(max(start - CUE, 0), stop), slice(start, stop)


def peak_attention(queries: Tensor, sinks: Tensor, chunk: Tensor, repeated: Tensor, scale: float) -> Tensor:
    """(kv_heads, chunk tokens). `repeated` are the keys of the queries' own tokens; all lack the axis of rows."""
    kv_heads, past = len(chunk), sinks.shape[1] + chunk.shape[1]
    keys = torch.cat([sinks, chunk, repeated], 1).float().mT
    grouped = (queries.float() * scale).unflatten(0, (kv_heads, -1))  # type: ignore[no-untyped-call]
    future = torch.ones(_BLOCK, _BLOCK, dtype=torch.bool, device=keys.device).triu_(1)
    peak = keys.new_zeros(kv_heads, chunk.shape[1])
    for start in range(0, queries.shape[1], _BLOCK):
        block = grouped[:, :, start : start + _BLOCK]
        size = block.shape[2]
        logits = (block.flatten(1, 2) @ keys[..., : past + start + size]).unflatten(1, (-1, size))
        logits[..., past + start :].masked_fill_(future[:size, :size], -torch.inf)
        peak = peak.maximum(logits.softmax(3).flatten(1, 2)[..., sinks.shape[1] : past].amax(1))
    return peak


def balanced(peaks: Tensor) -> Tensor:
    """A head that attends to every token in turn, as it copies them, would take most of a shared budget."""
    return peaks / peaks.mean(1, keepdim=True).clamp(min=1e-30).sqrt()


def score(evidence: Evidence) -> Tensor:
    """`evidence.earlier` holds each token's `balanced` `peak_attention`."""
    return protect(evidence.earlier, evidence, first=SINKS, last=min(evidence.kept // 16, CUE))
