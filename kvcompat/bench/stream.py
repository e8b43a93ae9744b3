"""A long text through a `SinkCache`, against recomputing the window."""

import math
from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

import kvcompat
from kvcompat.adapters.loading import Calls
from kvcompat.bench.machine import clock

TOKENS, WINDOW, SINKS = 20_000, 1024, 4
PARTS = 4
_CHUNKS_A_PART = 8
_SAMPLED = 16
"""The last tokens of each chunk are fed one at a time, timed, and also scored by the reference."""


def measure(model: Any, text: Tensor, window: int) -> Iterator[dict[str, Any]]:
    """One row for each quarter of the text."""
    calls, cache = Calls(kvcompat.attach(model)), kvcompat.SinkCache(window, SINKS)
    for part in torch.arange(len(text) - 1).tensor_split(PARTS):
        streamed: list[float] = []
        recomputed: list[float] = []
        times: list[float] = []
        for chunk in part.tensor_split(_CHUNKS_A_PART):
            start, stop = int(chunk[0]), int(chunk[-1]) + 1
            sampled = min(_SAMPLED, len(chunk) - 1)
            model(text[None, start : stop - sampled], **calls.cached(cache), **calls.last_logits())
            logits: list[Tensor] = []
            for token in text[stop - sampled : stop]:
                before = clock(text.device)
                logits.append(model(token[None, None], **calls.cached(cache)).logits[0])
                times.append(clock(text.device) - before)
            visible = torch.cat([text[:SINKS], text[max(stop - window + SINKS, SINKS) : stop]])
            reference = model(visible[None], use_cache=False, **calls.last_logits(sampled)).logits[0, -sampled:]
            for losses, guesses in ((streamed, torch.cat(logits)), (recomputed, reference)):
                losses.append(
                    float(torch.nn.functional.cross_entropy(guesses.float(), text[stop - sampled + 1 : stop + 1]))
                )
        yield {
            "tokens": cache.get_seq_length(),
            "ms/token": round(median(times) * 1e3, 1),
            "cache MB": round(cache.nbytes / 1e6, 1),
            "perplexity": round(math.exp(fmean(streamed)), 2),
            "recomputed": round(math.exp(fmean(recomputed)), 2),
        }
