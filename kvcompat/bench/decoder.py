"""Time `generate` with our cache and with each stock cache, in turn, and check that their logits agree."""

import copy
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvcompat
from kvcompat.adapters import loading, release
from kvcompat.adapters.native import parts_of_stock
from kvcompat.bench.machine import clock
from kvcompat.bench.workloads import Workload
from kvcompat.storage.tensors import Pair
from kvcompat.verification.trial import distance
from kvcompat.verification.verifier import TOLERANCES

QUESTION_TOKENS = 4
COLD_TOKENS = 32


class Run(NamedTuple):
    steps: list[float]
    total: float
    peak: int
    logits: list[tuple[Tensor, Tensor]]
    """(tokens so far, scores) of the first two steps."""


class Bench:
    """`text` and its keys and values are computed once; every workload takes its prompts from their start."""

    def __init__(self, model: Any, text: Tensor, context: list[Pair], tokens: int, scale: float) -> None:
        self.model, self.text, self.context, self.tokens, self.scale = model, text, context, tokens, scale
        self.calls = loading.Calls(model)

    def lengths(self, workload: Workload) -> list[int]:
        return [max(round(length * self.scale), 2) for length in workload.lengths]

    def prompts(self, workload: Workload) -> tuple[Tensor, Tensor]:
        lengths = self.lengths(workload)
        ids, mask = (
            torch.stack([torch.nn.functional.pad(row[:length], (max(lengths) - length, 0)) for length in lengths])
            for row in (self.text, torch.ones_like(self.text))
        )
        if workload.questions:
            questions = self.text[-workload.questions * QUESTION_TOKENS :].view(workload.questions, -1)
            ids = torch.cat([ids.expand(len(questions), -1), questions], 1)
            mask = torch.ones_like(ids)
        return ids, mask

    def filled(self, cache: Any, workload: Workload, copies: int) -> Any:
        """The cache with all but the last token of each prompt, or with the whole context."""
        held = [length - (not workload.questions) for length in self.lengths(workload)]
        for index, pair in enumerate([] if workload.cold else self.context):
            keys, values = (
                torch.cat([torch.nn.functional.pad(side[:, :, :each], (0, 0, max(held) - each, 0)) for each in held])
                .to(self.model.dtype)
                .repeat_interleave(copies, 0)
                for side in pair
            )
            cache.update(keys, values, index, {"cache_position": torch.arange(max(held), device=keys.device)})
        return cache

    def contenders(self, workload: Workload) -> dict[str, Callable[[], Any]]:
        model, copies = self.model, max(workload.questions, workload.beams)
        rows = len(workload.lengths) * copies
        needed = max(self.lengths(workload)) + QUESTION_TOKENS + self.tokens
        slots = max(round(workload.slots * self.scale), needed)
        stock = {
            "DynamicCache": lambda: self.filled(loading.stock_dynamic(model.config), workload, copies),
            "StaticCache": lambda: self.filled(loading.stock_static(model, rows, slots), workload, copies),
        }
        if workload.slots:
            del stock["DynamicCache"]
            return {**stock, "ours": lambda: self.filled(kvcompat.StaticCache(model.config, rows, slots), workload, 1)}
        if workload.cold or not workload.attached:  # a static cache only makes a prompt slower
            del stock["StaticCache"]
        if workload.compression is None:
            return {**stock, "ours": lambda: self.filled(kvcompat.DynamicCache(config=model.config), workload, 1)}
        compressed = kvcompat.CompressedCache(model, **workload.compression)
        model(self.prompts(workload)[0][:, :-1], **self.calls.cached(compressed), **self.calls.last_logits())
        return {**stock, "ours": lambda: copy.copy(compressed)}

    def run(self, workload: Workload, cache: Any) -> Run:
        (ids, mask), device = self.prompts(workload), self.model.device
        stamps: list[float] = []
        sizes: list[int] = []
        logits: list[tuple[Tensor, Tensor]] = []
        new = COLD_TOKENS if workload.cold else self.tokens

        def watch(so_far: Tensor, scores: Tensor) -> Tensor:
            stamps.append(clock(device))
            if len(stamps) in (1, new):
                sizes.append(_nbytes(cache))
            if len(logits) < 2:
                logits.append((so_far.clone(), scores.clone()))
            return scores

        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        start = clock(device)
        self.calls.generate(
            self.model,
            input_ids=ids,
            attention_mask=mask,
            num_beams=workload.beams,
            logits_processor=[watch],
            **{self.calls.generate_keyword: cache},
            **options,
        )
        return Run([after - before for before, after in pairwise(stamps)], clock(device) - start, max(sizes), logits)

    def measure(self, workload: Workload, repeats: int, bandwidth: float) -> dict[str, Any]:
        contenders = self.contenders(workload)
        runs: dict[str, list[Run]] = {name: [] for name in contenders}
        for repeat in range(1 if workload.cold else repeats):
            for name in list(contenders)[:: -1 if repeat % 2 else 1]:
                (kvcompat.attach if name == "ours" and workload.attached else kvcompat.detach)(self.model)
                runs[name].append(self.run(workload, contenders[name]()))
        kvcompat.detach(self.model)
        per_token = {name: median(step for run in each for step in run.steps) for name, each in runs.items()}
        whole = {name: median(run.total for run in each) for name, each in runs.items()}
        times = whole if workload.cold else per_token
        best = min((name for name in runs if name != "ours"), key=times.__getitem__)
        ours, stock = runs["ours"][0], runs[best][0]
        weights = sum(weight.nbytes for weight in self.model.parameters())
        return {
            "workload": workload.title,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "speed-up": round(times[best] / times["ours"], 2),
            "over": best,
            "over DynamicCache": round(times["DynamicCache"] / times["ours"], 2) if "DynamicCache" in times else None,
            "ms/token": round(per_token["ours"] * 1e3, 1),
            "stock ms/token": round(per_token[best] * 1e3, 1),
            "generate s": round(whole["ours"], 2),
            "stock generate s": round(whole[best], 2),
            "cache MB": round(ours.peak / 1e6, 1),
            "stock cache MB": round(stock.peak / 1e6, 1),
            "of memory limit": None
            if workload.slots
            else round((weights + ours.peak) / bandwidth / per_token["ours"], 2),
            "logits": "lossy" if workload.compression else _agreement(ours, stock, TOLERANCES[self.model.dtype]),
            "in mean": workload.attached,
        }


def supported(workload: Workload) -> bool:
    return not workload.attached or release.FULL


def _nbytes(cache: Any) -> int:
    if isinstance(cache, kvcompat.Cache):
        return cache.nbytes
    return sum(part.nbytes for part in parts_of_stock(cache))


def _agreement(ours: Run, stock: Run, tolerance: float) -> str:
    """Rows are compared while they have chosen the same tokens."""
    for (my_ids, mine), (its_ids, its) in zip(ours.logits, stock.logits, strict=True):
        alike = (my_ids == its_ids).all(1)
        if alike.any() and not distance(mine[alike], its[alike]) <= tolerance:
            return "DIFFER"
    return "agree"


def context_of(model: Any, text: Tensor) -> list[Pair]:
    cache, calls = kvcompat.DynamicCache(), loading.Calls(model)
    model(text[None], **calls.cached(cache), **calls.last_logits())
    return [(layer.keys, layer.values) for layer in cache.layers]
