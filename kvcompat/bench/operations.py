"""Each operation on a cache against its stock counterpart, and what loading and compressing cost beside a prompt."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

import kvcompat
from kvcompat.adapters import loading
from kvcompat.bench.decoder import context_of
from kvcompat.bench.machine import seconds
from kvcompat.compression.methods import METHODS
from kvcompat.storage.tensors import Pair

SHORT, LONG, COMPRESSED = 128, 4000, 2000
BEAMS = 4
Row = dict[str, Any]
Action = Callable[[Any], object]


def _row(name: str, tokens: int, mine: float, its: float) -> Row:
    times = {"ms": round(mine * 1e3, 2), "stock ms": round(its * 1e3, 2)}
    return {"operation": name, "tokens": tokens, **times, "speed-up": round(its / mine, 2)}


def _append(cache: Any, context: list[Pair], tokens: slice, rows: int = 1) -> Any:
    for index, (keys, values) in enumerate(context):
        cache.update(keys[:, :, tokens].expand(rows, -1, -1, -1), values[:, :, tokens].expand(rows, -1, -1, -1), index)
    return cache


def on_caches(model: Any, text: Tensor, repeats: int) -> Iterator[Row]:
    """Each time covers all the layers, and is the median over newly filled caches."""
    device, length, contexts = model.device, len(text), []
    computing = seconds(lambda: contexts.append(context_of(model, text)), device)
    context, order = contexts[0], torch.arange(BEAMS, device=device).roll(1)
    kinds = partial(kvcompat.DynamicCache, config=model.config), partial(loading.stock_dynamic, model.config)

    def once(make: Callable[[], Any], prepare: Action, action: Action) -> float:
        cache = make()
        prepare(cache)
        return seconds(lambda: action(cache), device)

    def timed(prepare: Action, ours: Action, theirs: Action | None = None) -> Iterator[float]:
        """The first turn only warms the allocator."""
        turns = [list(map(once, kinds, (prepare, prepare), (ours, theirs or ours))) for _ in range(repeats + 1)]
        return map(median, zip(*turns[1:], strict=True))

    def fill(cache: Any) -> None:
        _append(cache, context, slice(None))

    def fan_out(cache: Any) -> None:
        fill(cache)
        cache.batch_repeat_interleave(BEAMS)
        _append(cache, context, slice(1), BEAMS)

    yield _row("construct", 0, *(median(seconds(make, device) for _ in range(repeats)) for make in kinds))
    operations: dict[str, tuple[Action, Action]] = {
        "fill": (id, fill),
        "append a token": (fill, lambda cache: _append(cache, context, slice(1))),
        "crop, then append": (fill, lambda cache: (cache.crop(-1), _append(cache, context, slice(1)))),
        f"repeat to {BEAMS} rows": (fill, lambda cache: cache.batch_repeat_interleave(BEAMS)),
        f"reorder {BEAMS} beams": (fan_out, lambda cache: cache.reorder_cache(order)),
        "deepcopy": (fill, copy.deepcopy),
    }
    for name, (prepare, action) in operations.items():
        yield _row(name, length, *timed(prepare, action))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        saving = timed(fill, lambda cache: cache.save(ours), lambda cache: torch.save(cache, theirs))
        mine, its = timed(id, lambda _: kvcompat.load(ours, device), lambda _: torch.load(theirs, weights_only=False))
    yield _row("save, or torch.save", length, *saving)
    yield _row("load, or torch.load", length, mine, its)
    yield _row("load, or compute", length, mine, computing)


def on_prompts(model: Any, text: Tensor, repeats: int) -> Iterator[Row]:
    """A prompt with each method, a quarter kept, against the same prompt in a stock cache."""
    calls, device = loading.Calls(model), model.device

    def prompt(cache: Any) -> float:
        return seconds(lambda: model(text[None], **calls.cached(cache), **calls.last_logits()), device)

    for method in METHODS:
        times = []
        for _ in range(repeats):
            mine = prompt(kvcompat.CompressedCache(model, method, keep=1 / 4))
            kvcompat.detach(model)
            times.append((mine, prompt(loading.stock_dynamic(model.config))))
        yield _row(f"prompt and {method}, or prompt", len(text), *map(median, zip(*times, strict=True)))
