"""Recall against real bytes, for each method. The question comes after the compression unless a row says otherwise."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcompat.adapters.loading import Calls
from kvcompat.attaching.compressed import CompressedCache
from kvcompat.bench.needles import Document, Question
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.quantized import QuantizedCache
from kvcompat.compression.methods import METHODS

ASKED_FIRST = "snapkv, question in the prompt"


class Setting(NamedTuple):
    method: str
    keep: float = 1.0
    bits: int | None = None


def settings(methods: list[str] | None) -> list[Setting]:
    found = [Setting("kivi", bits=bits) for bits in (4, 2)]
    found += [Setting(method, keep) for method in METHODS for keep in (1 / 2, 1 / 4, 1 / 8)]
    found += [Setting(ASKED_FIRST, keep) for keep in (1 / 4, 1 / 8)]
    found += [Setting("kvzip", keep, 4) for keep in (1 / 4, 1 / 5, 1 / 6, 1 / 8, 1 / 12)]
    return [Setting("none"), *(each for each in found if not methods or each.method.partition(",")[0] in methods)]


class _Asker:
    """Asks the questions of one document."""

    def __init__(self, model: Any, tokenizer: Any, context: list[int]) -> None:
        self.model, self.tokenizer, self.calls, self.context = model, tokenizer, Calls(model), context

    def feed(self, cache: Any, rows: list[list[int]], logits: int = 0) -> Tensor:
        width = max(map(len, rows))  # padding on the right needs no mask
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=self.model.device)
        output: Tensor = self.model(ids, **self.calls.cached(cache), **self.calls.last_logits(logits)).logits
        return output

    def filled(self, setting: Setting, prompt: list[int]) -> DynamicCache:
        method = setting.method.partition(",")[0]
        if method in METHODS:
            cache: DynamicCache = CompressedCache(
                self.model, method, setting.keep, bits=setting.bits, tokenizer=self.tokenizer
            )
        else:
            cache = DynamicCache() if setting.bits is None else QuantizedCache(setting.bits, 32, 32)
        self.feed(cache, [prompt], 1)
        return cache

    def recalled(self, cache: Any, questions: list[Question]) -> int:
        """How many answers greedy decoding would give exactly."""
        guesses = self.feed(cache, [each.asked + each.answer[:-1] for each in questions]).argmax(2).tolist()
        return sum(
            guess[len(each.asked) - 1 :][: len(each.answer)] == each.answer
            for guess, each in zip(guesses, questions, strict=True)
        )

    def results(self, chosen: list[Setting], questions: list[Question]) -> Iterator[tuple[Setting, int, float]]:
        """(setting, answers recalled, bytes), possibly in parts."""
        for setting in chosen:
            if setting.method != ASKED_FIRST:
                cache = self.filled(setting, self.context)
                size = cache.nbytes
                yield setting, self.recalled(cache, questions), size
                continue
            for question in questions:
                cache = self.filled(setting, self.context + question.asked[:-1])
                share = cache.nbytes / len(questions)
                yield setting, self.recalled(cache, [question._replace(asked=question.asked[-1:])]), share


@torch.no_grad()
def measure(model: Any, tokenizer: Any, documents: Iterable[Document], chosen: list[Setting]) -> list[dict[str, Any]]:
    recalled, sizes = dict.fromkeys(chosen, 0), dict.fromkeys(chosen, 0.0)
    questions = tokens = bfloat16_bytes = 0
    for document in documents:
        asker = _Asker(model, tokenizer, document.context)
        questions, tokens = questions + len(document.questions), tokens + len(document.context)
        bfloat16_bytes += 2 * sum(
            each.numel() for pair in asker.filled(Setting("none"), document.context) for each in pair
        )
        for setting, count, size in asker.results(chosen, document.questions):
            recalled[setting] += count
            sizes[setting] += size
    return [
        {
            "method": setting.method,
            "keep": f"1/{1 / setting.keep:.0f}" if setting.keep < 1 else "all",
            "bits": setting.bits,
            "recalled": recalled[setting],
            "questions": questions,
            "bytes per token": round(sizes[setting] / tokens),
            "times smaller than bfloat16": round(bfloat16_bytes / sizes[setting], 1),
        }
        for setting in chosen
    ]
