"""One allocation for 64 rows against a stock static cache of the exact size, in Whisper's decoder."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from torch import Tensor

import kvcompat
from kvcompat.adapters import loading, upstream
from kvcompat.bench.machine import clock
from kvcompat.verification.trial import distance
from kvcompat.verification.verifier import TOLERANCES

BATCHES = (1, 8, 32, 64)
TOKENS = 128
_WARM_UP = 3


def measure(model: Any, compiled: bool, scale: float) -> Iterator[dict[str, Any]]:
    calls, device, config = loading.Calls(model), model.device, model.config
    tokens, frames = max(round(TOKENS * scale), _WARM_UP + 1), config.max_source_positions

    def stock(rows: int) -> Any:
        return upstream.EncoderDecoderCache(*(loading.stock_static(model, rows, each) for each in (tokens, frames)))

    def forward(ids: Tensor, encoded: Tensor, cache: Any, extra: dict[str, Any]) -> Tensor:
        logits: Tensor = model(decoder_input_ids=ids, encoder_outputs=(encoded,), **calls.cached(cache), **extra).logits
        return logits

    ours = kvcompat.EncoderDecoderCache(
        *(kvcompat.StaticCache(config, max(BATCHES), each) for each in (tokens, frames))
    )
    for rows in BATCHES:
        torch.compiler.reset()
        ours.reset()
        decode = torch.compile(forward, fullgraph=True, dynamic=False) if compiled else forward
        caches = {"ours": ours, "stock": stock(rows)}
        encoded = torch.randn(rows, frames, config.d_model, device=device, dtype=model.dtype)
        times: dict[str, list[float]] = {name: [] for name in caches}
        worst = 0.0
        for index in range(tokens):
            ids, logits = torch.randint(1000, (rows, 1), device=device) % config.vocab_size, {}
            for name in list(caches)[:: -1 if index % 2 else 1]:
                extra, start = calls.cache_position(index, index + 1, device), clock(device)
                logits[name] = (decode if index else forward)(ids, encoded, caches[name], extra)
                times[name].append(clock(device) - start)
            worst = max(worst, distance(logits["ours"], logits["stock"]))
        mine, its = (median(times[name][_WARM_UP:]) for name in caches)
        yield {
            "workload": f"whisper, batch {rows}, {'compiled' if compiled else 'eager'}",
            "dtype": str(model.dtype).removeprefix("torch."),
            "speed-up": round(its / mine, 2),
            "ms/token": round(mine * 1e3, 1),
            "stock ms/token": round(its * 1e3, 1),
            "logits": "agree" if worst <= TOLERANCES[model.dtype] else "DIFFER",
        }
