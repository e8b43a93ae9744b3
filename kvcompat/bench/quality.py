"""Recall against real bytes, for each method. The question comes after the compression unless a row says otherwise."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcompat.adapters.layer import Layer
from kvcompat.adapters.loading import Calls
from kvcompat.bench.needles import Document, Question
from kvcompat.caches.compressed import CompressedCache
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


class _Prefilled:
    """One document's keys, with all that any method needs, so that each setting need not compute them again."""

    def __init__(self, model: Any, tokenizer: Any, context: list[int]) -> None:
        self.model, self.tokenizer, self.calls = model, tokenizer, Calls(model)
        self.cache = CompressedCache(model, keep=1)
        self.cache._method, self.cache._holding = self.cache._method._replace(queries=None), True
        self.feed(self.cache, [context], 1)
        self.known: dict[str, list[Tensor] | None] = {}
        self.pairs = [(store.sides[0].view(), store.sides[1].view()) for store in self.cache._evicting()]

    def feed(self, cache: Any, rows: list[list[int]], logits: int = 0) -> Tensor:
        width = max(map(len, rows))  # padding on the right needs no mask
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=self.model.device)
        output: Tensor = self.model(ids, **self.calls.cached(cache), **self.calls.last_logits(logits)).logits
        return output

    def compressed(self, setting: Setting, source: CompressedCache) -> CompressedCache:
        method = setting.method.partition(",")[0]
        cache = CompressedCache(self.model, method, setting.keep, bits=setting.bits, tokenizer=self.tokenizer)
        cache.layers, wanted = copy.copy(source).layers, cache._method.queries
        for store in cache._evicting():
            if wanted is not None:
                queries = store.notes.pop("queries").view()
                if wanted:
                    store.note("queries", queries, wanted)
        scores = cache._compress(source._held_step, known=self.known.get(method))
        if cache._method.replays or cache._method.tally:
            self.known[method] = scores
        return cache

    def caches(self, setting: Setting) -> Any:
        if setting.method not in ("none", "kivi"):
            return self.compressed(setting, self.cache)
        cache = DynamicCache() if setting.bits is None else QuantizedCache(setting.bits, 32, 32)
        cache.layers = copy.copy(self.cache).layers
        for index, layer in enumerate(cache.layers):
            if not isinstance(layer, Layer) or not layer.is_initialized:
                continue
            keys, values = layer.keys, layer.values
            cache.layers[index] = Layer(cache._new_store(None))
            cache.update(keys, values, index)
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
                cache = self.caches(setting)
                size = cache.nbytes
                yield setting, self.recalled(cache, questions), size
        late = [setting for setting in chosen if setting.method == ASKED_FIRST]
        for question in questions if late else ():
            source = copy.copy(self.cache)
            self.feed(source, [question.asked[:-1]], 1)
            for setting in late:
                cache = self.compressed(setting, source)
                size = cache.nbytes / len(questions)
                yield setting, self.recalled(cache, [question._replace(asked=question.asked[-1:])]), size


@torch.no_grad()
def measure(model: Any, tokenizer: Any, documents: Iterable[Document], chosen: list[Setting]) -> list[dict[str, Any]]:
    recalled, sizes = dict.fromkeys(chosen, 0), dict.fromkeys(chosen, 0.0)
    questions = tokens = bfloat16_bytes = 0
    for document in documents:
        prefilled = _Prefilled(model, tokenizer, document.context)
        questions, tokens = questions + len(document.questions), tokens + len(document.context)
        bfloat16_bytes += 2 * sum(keys.numel() + values.numel() for keys, values in prefilled.pairs)
        for setting, count, size in prefilled.results(chosen, document.questions):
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
