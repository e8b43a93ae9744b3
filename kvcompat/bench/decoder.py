"""Time `generate` with our cache and with each of transformers' ways, in turn, and check that their logits agree."""

import copy
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

import kvcompat
from kvcompat.adapters import batching, benchmarks, loading, plan, release
from kvcompat.adapters.native import parts_of_stock
from kvcompat.adapters.upstream import Model, StockCache
from kvcompat.bench.machine import PeakMemory, clock
from kvcompat.bench.workloads import Workload
from kvcompat.storage.tensors import Pair
from kvcompat.verification.trial import distance
from kvcompat.verification.verifier import TOLERANCES

QUESTION_TOKENS = 4
COLD_TOKENS = 32
OURS, COMPILED, BATCH = "kvcompat", "compiled StaticCache", "generate_batch"
Row = dict[str, object]


class Run(NamedTuple):
    """One call of `generate`. Times are in seconds, and sizes in bytes."""

    steps: list[float]
    total: float
    cache_size: int | None
    peak: int | None
    """The most memory in use, beyond that before the cache was made."""
    logits: list[tuple[Tensor, Tensor]]
    """(tokens so far, scores) of the first two steps and the last."""


Contender = Callable[[PeakMemory | None], Run]


class Bench:
    """`context` has the keys and values of `text`; every workload takes its prompts from their start."""

    def __init__(self, model: Model, text: Tensor, context: list[Pair], tokens: int, scale: float) -> None:
        self.model, self.text, self.context, self.tokens, self.scale = model, text, context, tokens, scale
        self.calls = loading.Calls(model)

    def lengths(self, workload: Workload) -> list[int]:
        return [max(round(length * self.scale), 3) for length in workload.lengths]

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

    def filled(self, cache: StockCache, workload: Workload, copies: int = 1) -> StockCache:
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

    def compressed(self, workload: Workload) -> kvcompat.Cache:
        """The method scores keys alone, so the layers are given theirs, and a pass of one token compresses them."""
        cache, held = kvcompat.CompressedCache(self.model, **workload.compression or {}), self.lengths(workload)[0] - 2
        cache.append_new_layers(len(self.context) - 1)
        for layer, pair in zip(cache.layers, self.context, strict=True):
            layer.update(*(side[:, :, :held].to(self.model.dtype) for side in pair))
        self.model(self.text[None, held : held + 1], **self.calls.cached(cache))
        return cache

    def contenders(self, workload: Workload, every: bool) -> dict[str, Contender]:
        """Without `every`, only those that need no compiler and take a filled cache."""
        model, copies = self.model, max(workload.questions, workload.beams)
        rows = len(workload.lengths) * copies
        needed = max(self.lengths(workload)) + QUESTION_TOKENS + max(self.tokens, COLD_TOKENS * workload.cold)
        slots = max(round(workload.slots * self.scale), needed)

        def ours() -> StockCache:
            if workload.compression:
                return self.compressed(workload)
            if workload.slots:
                return self.filled(kvcompat.StaticCache(model.config, rows, slots), workload)
            return self.filled(kvcompat.DynamicCache(config=model.config), workload)

        makers: dict[str, Callable[[], StockCache]] = {}
        if not workload.slots:
            makers["DynamicCache"] = lambda: self.filled(loading.stock_dynamic(model.config), workload, copies)
        if workload.attached and not workload.cold:  # a static cache only makes a prompt slower
            makers["StaticCache"] = lambda: self.filled(loading.stock_static(model, rows, slots), workload, copies)
        found: dict[str, Contender] = {name: partial(self.run, workload, model, make) for name, make in makers.items()}
        if every and "StaticCache" in makers and benchmarks.can_compile():
            kept = cache(lambda: loading.stock_static(model, rows, slots))  # another address would be compiled anew

            def again() -> StockCache:
                kept().reset()
                return self.filled(kept(), workload, copies)

            torch.compiler.reset()
            found[COMPILED] = partial(self.run, workload, copy.copy(model), again)  # the model keeps what it compiles
        if every and workload.attached and workload.beams == 1 and not workload.slots and batching.IS_AVAILABLE:
            found[BATCH] = partial(self.run_batch, workload)
        return found | {OURS: partial(self.run, workload, model, ours)}

    def run(self, workload: Workload, model: Model, make: Callable[[], StockCache], memory: PeakMemory | None) -> Run:
        (ids, mask), device, cache = self.prompts(workload), model.device, make()
        stamps: list[float] = []
        sizes: list[int] = []
        logits: list[tuple[Tensor, Tensor]] = []
        new = COLD_TOKENS if workload.cold else self.tokens

        def watch(so_far: Tensor, scores: Tensor) -> Tensor:
            stamps.append(clock(device))
            if len(stamps) == new:
                sizes.append(_nbytes(cache))
            if len(stamps) in (1, 2, new):
                logits.append((so_far.clone(), scores.clone()))
            return scores

        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        options |= benchmarks.compile_options(compiled=model is not self.model) | {self.calls.generate_keyword: cache}
        if memory is not None:
            memory.forget_peak()
        start = clock(device)
        self.calls.generate(
            model, input_ids=ids, attention_mask=mask, num_beams=workload.beams, logits_processor=[watch], **options
        )
        steps, total = [after - before for before, after in pairwise(stamps)], clock(device) - start
        return Run(steps, total, sizes[0], memory.peak() if memory else None, logits)

    def run_batch(self, workload: Workload, memory: PeakMemory | None) -> Run:
        """It cannot be given a filled cache, so its whole time includes the prompts. It gives no logits."""
        prompts = [row[real != 0].tolist() for row, real in zip(*self.prompts(workload), strict=True)]
        start = clock(self.model.device)
        steps = benchmarks.batch_steps(self.model, prompts, COLD_TOKENS if workload.cold else self.tokens)
        return Run(steps, clock(self.model.device) - start, None, memory.peak() if memory else None, [])

    def race(
        self, workload: Workload, contenders: dict[str, Contender], calls: int
    ) -> tuple[dict[str, list[Run]], Row]:
        """Each contender's runs, and the errors of those of transformers that could not run."""
        runs: dict[str, list[Run]] = {name: [] for name in contenders}
        errors: Row = {}
        for call in range(calls):
            for name in list(runs)[:: -1 if call % 2 else 1]:
                if name == OURS and workload.attached:
                    kvcompat.attach(self.model, fast=self.model.device.type != "cpu")
                try:
                    runs[name].append(contenders[name](None if call else PeakMemory(self.model.device)))
                except RuntimeError as error:  # no memory, or no compiler
                    if name == OURS or len(runs) == 2:
                        raise
                    errors[name] = " ".join(str(error).split())[:120]
                    del runs[name]
                finally:
                    kvcompat.detach(self.model)
        return runs, errors

    def measure(self, workload: Workload, repeats: int, bandwidth: float, every: bool) -> tuple[Row, list[Row]]:
        """The workload's row, and one for each contender."""
        calls = 1 if workload.cold else repeats * workload.more_calls
        runs, errors = self.race(workload, self.contenders(workload, every), calls)
        per_token = {name: _step(each) for name, each in runs.items()}
        times = {name: each[0].total for name, each in runs.items()} if workload.cold else per_token
        best = min((name for name in runs if name != OURS), key=times.__getitem__)
        ours, judge = runs[OURS][0], runs[best if best != BATCH else next(iter(runs))][0]
        weights, held = self._weight_bytes(), self._held_bytes(workload, ours)
        label: Row = {"workload": workload.title, "dtype": str(self.model.dtype).removeprefix("torch.")}
        row = label | {
            "speed-up": round(times[best] / times[OURS], 2),
            "over": best,
            "over DynamicCache": round(times["DynamicCache"] / times[OURS], 2) if "DynamicCache" in times else None,
            "ms/token": _ms(per_token[OURS]),
            "stock ms/token": _ms(per_token[best]),
            "of memory limit": round((weights + held) / bandwidth / per_token[OURS], 2),
            "logits": "lossy" if workload.compression else _agreement(ours, judge, TOLERANCES[self.model.dtype]),
        }
        if (alone := self._attention_alone(workload)) is not None:
            rival = min((name for name in runs if name not in (OURS, BATCH)), key=times.__getitem__, default="")
            pair = {name: each for name, each in alone.contenders(workload, every).items() if name in (rival, OURS)}
            steps = {name: _step(each) for name, each in alone.race(workload, pair, workload.more_calls)[0].items()}
            row |= {
                "attention speed-up": round(steps[rival] / steps[OURS], 2) if rival in steps else None,
                "attention ms": _ms(steps[OURS]),
                "stock attention ms": _ms(steps[rival]) if rival in steps else None,
                "attention, of memory limit": round(held / bandwidth / steps[OURS], 2),
            }
        details = [label | _details(name, each) for name, each in runs.items()]
        return row, details + [label | {"contender": name, "error": error} for name, error in errors.items()]

    def _attention_alone(self, workload: Workload) -> "Bench | None":
        """None unless every layer attends to all its keys, and they are alike."""
        (keys, _), heads = self.context[0], plan.setting(self.model.config, "num_attention_heads")
        alike = {side.shape for pair in self.context for side in pair} == {keys.shape}
        if workload.cold or not (release.FULL and alike and heads) or plan.has_local_attention(self.model.config):
            return None
        model = benchmarks.attention_alone(len(self.context), heads, keys[:, :, :1].to(self.model.dtype))
        return Bench(model, self.text % model.config.vocab_size, self.context, self.tokens, self.scale)

    def _weight_bytes(self) -> int:
        """A step reads only one row of the input embeddings, unless they are the output's too."""
        table, head = self.model.get_input_embeddings().weight, self.model.get_output_embeddings()
        unread = 0 if head is None or head.weight is table else table.nbytes
        return int(sum(weight.nbytes for weight in self.model.parameters()) - unread)

    def _held_bytes(self, workload: Workload, ours: Run) -> int:
        """The least that a step has to read of the cache: each real token, and a shared one once."""
        if workload.compression:
            return ours.cache_size or 0
        numbers = sum(side[:, :, :1].numel() for pair in self.context for side in pair)
        return int(numbers * self.model.dtype.itemsize * sum(self.lengths(workload)))


def supported(workload: Workload) -> bool:
    return not workload.attached or release.FULL


def _step(runs: list[Run]) -> float:
    """The median step of the repeated calls, if there were any."""
    return median(step for run in runs[1:] or runs for step in run.steps)


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 2)


def _details(name: str, runs: list[Run]) -> Row:
    first, sizes = runs[0], {"cache MB": runs[0].cache_size, "peak MB": runs[0].peak}
    return {
        "contender": name,
        "ms/token": _ms(_step(runs)),
        "first call s": round(first.total, 2),
        "repeated call s": round(median(run.total for run in runs[1:]), 2) if runs[1:] else None,
        **{column: None if size is None else round(size / 1e6, 1) for column, size in sizes.items()},
    }


def _nbytes(cache: StockCache) -> int:
    if isinstance(cache, kvcompat.Cache):
        return cache.nbytes
    return sum(part.nbytes for part in parts_of_stock(cache))


def _agreement(ours: Run, stock: Run, tolerance: float) -> str:
    """Rows are compared while they have chosen the same tokens."""
    for (my_ids, mine), (its_ids, its) in zip(ours.logits, stock.logits, strict=False):
        alike = (my_ids == its_ids).all(1)
        if alike.any() and not distance(mine[alike], its[alike]) <= tolerance:
            return "DIFFER"
    return "agree" if stock.logits else "not compared"


def context_of(model: Model, text: Tensor) -> list[Pair]:
    cache, calls = kvcompat.DynamicCache(), loading.Calls(model)
    model(text[None], **calls.cached(cache), **calls.last_logits())
    return [(layer.keys, layer.values) for layer in cache.layers]


def random_context(model: Model, tokens: int) -> list[Pair]:
    """For a model with random weights, whose own keys and values would mean no more."""
    pairs = context_of(model, torch.zeros(1, dtype=torch.long, device=model.device))
    shape = 1, pairs[0][0].shape[1], tokens, pairs[0][0].shape[3]
    return [(keys.new_empty(shape).normal_(), values.new_empty(shape).normal_()) for keys, values in pairs]
