"""Recall and divergence against real bytes. The question comes after the compression unless a row says otherwise."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from kvcompat.adapters.loading import Calls
from kvcompat.adapters.upstream import Model, Tokenizer
from kvcompat.attaching.compressed import CompressedCache
from kvcompat.bench import intervals
from kvcompat.bench.needles import Document, Question
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.quantized import QuantizedCache
from kvcompat.compression.methods import METHODS
from kvcompat.errors import CacheError

ASKED_FIRST = "snapkv, question in the prompt"
RATIOS = (8, 14, 20, 27, 40)
BEST = ("matching", "kvzip")
"""The methods that are tried at each ratio, unless others are named."""

Row = dict[str, object]


class Setting(NamedTuple):
    method: str
    keep: float | None = None
    bits: int | None = None
    ratio: float | None = None


class Outcome(NamedTuple):
    """One setting on one document."""

    recalled: list[bool]
    """For each question, whether greedy decoding gives exactly the answer."""
    divergence: float | None
    """KL(uncompressed || this setting) of the predictions on the prose that follows, in nats a token."""
    tokens: int
    nbytes: float
    bfloat16_bytes: int


UNCOMPRESSED = Setting("none")


def settings(methods: list[str] | None, ratios: list[float] | None = None) -> list[Setting]:
    """Those of these `methods`, or of all. With `ratios`, only those sizes."""
    if ratios:
        if methods and "kivi" in methods:
            raise CacheError("--ratio applies to the methods of CompressedCache, not to kivi")
        sized = [Setting(method, ratio=ratio) for method in methods or BEST if method in METHODS for ratio in ratios]
        return list(dict.fromkeys([UNCOMPRESSED, *sized]))
    found = [Setting("kivi", bits=bits) for bits in (4, 2)]
    found += [Setting(method, keep) for method in METHODS for keep in (1 / 2, 1 / 4, 1 / 8)]
    found += [Setting(ASKED_FIRST, keep) for keep in (1 / 4, 1 / 8)]
    found += [Setting(method, ratio=ratio) for method in BEST for ratio in RATIOS]
    return [UNCOMPRESSED, *(each for each in found if not methods or each.method.partition(",")[0] in methods)]


class Trial:
    """One document, to try settings on. It uses a cache as any caller of the model would."""

    def __init__(self, model: Model, tokenizer: Tokenizer, document: Document) -> None:
        self.model, self.tokenizer, self.calls, self.document = model, tokenizer, Calls(model), document
        cache = self._filled(UNCOMPRESSED, document.context)
        nbytes, self.bfloat16_bytes = cache.nbytes, 2 * sum(each.numel() for pair in cache for each in pair)
        self.expected = self._predictions(cache)
        self.uncompressed = self._outcome(cache, nbytes, 0.0)

    def outcome(self, setting: Setting) -> Outcome:
        if setting == UNCOMPRESSED:
            return self.uncompressed
        if setting.method == ASKED_FIRST:
            return self._asked_first(setting)
        cache = self._filled(setting, self.document.context)
        nbytes, predictions = cache.nbytes, self._predictions(cache)
        divergence = kl_div(predictions, self.expected, reduction="batchmean", log_target=True)
        return self._outcome(cache, nbytes, float(divergence))

    def _outcome(self, cache: DynamicCache, nbytes: int, divergence: float) -> Outcome:
        recalled = self._recalled(cache, self.document.questions)
        return Outcome(recalled, divergence, len(self.document.context), nbytes, self.bfloat16_bytes)

    def _asked_first(self, setting: Setting) -> Outcome:
        recalled, sizes = [], []
        for question in self.document.questions:
            cache = self._filled(setting, self.document.context + question.asked[:-1])
            sizes.append(cache.nbytes)
            recalled += self._recalled(cache, [question._replace(asked=question.asked[-1:])])
        return Outcome(recalled, None, len(self.document.context), fmean(sizes), self.bfloat16_bytes)

    def _feed(self, cache: DynamicCache, rows: list[list[int]], logits: int = 0) -> Tensor:
        width = max(map(len, rows))  # padding on the right needs no mask
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=self.model.device)
        output: Tensor = self.model(ids, **self.calls.cached(cache), **self.calls.last_logits(logits)).logits
        return output

    def _filled(self, setting: Setting, prompt: list[int]) -> DynamicCache:
        method, keep, bits, ratio = setting.method.partition(",")[0], *setting[1:]
        if method in METHODS:
            cache: DynamicCache = CompressedCache(
                self.model, method, keep, bits=bits, tokenizer=self.tokenizer, ratio=ratio
            )
        else:
            cache = DynamicCache() if bits is None else QuantizedCache(bits, 32, 32)
        self._feed(cache, [prompt], 1)
        return cache

    def _predictions(self, cache: DynamicCache) -> Tensor:
        with cache.temporary():
            return self._feed(cache, [self.document.following])[0].float().log_softmax(1).clamp(min=-1e4)

    def _recalled(self, cache: DynamicCache, questions: list[Question]) -> list[bool]:
        guesses = self._feed(cache, [each.asked + each.answer[:-1] for each in questions]).argmax(2).tolist()
        return [
            guess[len(each.asked) - 1 :][: len(each.answer)] == each.answer
            for guess, each in zip(guesses, questions, strict=True)
        ]


@torch.no_grad()
def measure(model: Model, tokenizer: Tokenizer, documents: Iterable[Document], chosen: list[Setting]) -> list[Row]:
    outcomes: dict[Setting, list[Outcome]] = {setting: [] for setting in chosen}
    for document in documents:
        trial = Trial(model, tokenizer, document)
        for setting, own in outcomes.items():
            own.append(trial.outcome(setting))
    return [row(setting, own, outcomes[UNCOMPRESSED]) for setting, own in outcomes.items()]


def row(setting: Setting, outcomes: list[Outcome], uncompressed: list[Outcome]) -> Row:
    """The line of results for one setting. Both lists have an item for each document."""
    recalled, baseline = ([sum(each.recalled) for each in own] for own in (outcomes, uncompressed))
    questions, nbytes = sum(len(each.recalled) for each in outcomes), sum(each.nbytes for each in outcomes)
    divergences = [each.divergence for each in outcomes if each.divergence is not None]
    is_lossy = setting != UNCOMPRESSED
    return {
        "method": setting.method,
        "ratio": setting.ratio,
        "keep": setting.keep and f"1/{1 / setting.keep:.0f}",
        "bits": setting.bits,
        "recalled": sum(recalled),
        "questions": questions,
        **_estimate("recall %", intervals.proportion(sum(recalled), questions), 100, 1),
        **_estimate("% of uncompressed", intervals.quotient(recalled, baseline) if is_lossy else None, 100, 1),
        **_estimate("KL", intervals.quotient(divergences, [1] * len(divergences)) if is_lossy else None, 1, 4),
        "bytes per token": round(nbytes / sum(each.tokens for each in outcomes)),
        "times smaller than bfloat16": round(sum(each.bfloat16_bytes for each in outcomes) / nbytes, 1),
    }


def _estimate(name: str, estimate: intervals.Estimate | None, factor: int, digits: int) -> Row:
    value, interval = estimate or (None, None)
    return {
        name: None if value is None else round(factor * value, digits),
        f"{name}, 95% CI": interval and [round(factor * each, digits) for each in interval],
    }
