"""`CompressedCache`: keeps the tokens that a method scores highest, and frees the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters import plan
from kvcompat.adapters.layer import whole_number
from kvcompat.adapters.shards import Shards
from kvcompat.attention.seam import Call
from kvcompat.attention.step import Step
from kvcompat.caches import attaching, replay
from kvcompat.caches.base import Options
from kvcompat.caches.compressed_layer import CompressedLayer, finish
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.quantized import checked_bits
from kvcompat.compression import methods
from kvcompat.compression.budgets import ALLOCATIONS, across
from kvcompat.compression.choice import choose
from kvcompat.compression.evidence import Scorer
from kvcompat.compression.scorers.kvzip import Prompts
from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, State, Store
from kvcompat.storage.evicting import Evicting
from kvcompat.storage.ragged import Ragged
from kvcompat.storage.slots import Precision

Targets = list[int | None]

GROUPS = (64, 64, 1)
"""With `bits`: the tokens that share a key's range, the channels that share a value's, and the exact first keys."""


class CompressedCache(DynamicCache):
    """Attaches `model`. Give `keep`, a share of the prompt, or `budget`, the tokens a head may hold on average.

    `method` is a name in `compression.methods`, or a function from `Evidence` to scores. `allocation` is "uniform",
    "pyramid" or "shared", and by default that of the method's paper. `bits` also quantises what is kept. With a
    `tokenizer`, kvzip asks the model in words to repeat the text.
    """

    _lossless = False
    _marks_prompt = True
    _listener: Any = None
    """Hears each layer's queries during a replay."""
    _holding = False
    _held_step: Step | None = None
    _reads: tuple[tuple[int, int], ...] = ()
    """(id of the module, layer) for each call of attention in the last step, so that `verify` can follow them."""

    def __init__(
        self,
        model: Any,
        method: str | Scorer = "kvzip",
        keep: float | None = None,
        budget: int | None = None,
        bits: int | None = None,
        tokenizer: Any = None,
        allocation: str | None = None,
    ) -> None:
        prompts = list(Prompts.of(tokenizer))
        self._configure(
            {
                "method": method,
                "keep": keep,
                "budget": budget,
                "bits": bits,
                "allocation": allocation,
                "prompts": prompts,
            }
        )
        config = attaching.attach_for(model, "CompressedCache").config
        self._follow(plan.plan(config))

    def _configure(self, settings: State) -> None:
        keep, budget, bits = settings["keep"], settings["budget"], settings["bits"]
        self.method, self._method = settings["method"], methods.find(settings["method"])
        if (keep is None) == (budget is None):
            raise CacheError("give either keep, a share of the prompt, or budget, a number of tokens; not both")
        if keep is not None and (isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < float(keep) <= 1):
            raise CacheError(f"keep is the share of the prompt that stays, so it must be in (0, 1], not {keep!r}")
        self.keep = None if keep is None else float(keep)
        self.budget = None if budget is None else whole_number(budget, "budget", 1)
        self.bits = None if bits is None else checked_bits(bits, "bits")
        self.allocation = settings["allocation"] or self._method.allocation
        if self.allocation not in ALLOCATIONS:
            raise CacheError(f"unknown allocation {self.allocation!r}; use one of {', '.join(ALLOCATIONS)}")
        self._prompts = Prompts(*settings["prompts"])

    def _settings(self) -> State:
        method = self.method
        if callable(method) and not self._scoring():
            method = "streaming"  # never used again, and a function cannot be saved
        named = {name: getattr(self, name) for name in ("keep", "budget", "bits", "allocation")}
        return {"method": method, **named, "prompts": list(self._prompts)}

    def _shown_settings(self) -> State:
        return {**super()._shown_settings(), "method": getattr(self.method, "__name__", self.method)}

    def _new_store(self, window: int | None) -> Store:
        return Evicting(window)

    def _evicting(self) -> list[Evicting]:
        return [store for store in self._stores() if isinstance(store, Evicting) and store.rows]

    def _scoring(self) -> bool:
        """Whether an eviction is still to come."""
        first = self._attending(0)
        return self.budget is not None or not (isinstance(first, Evicting) and first.body is not None)

    @property
    def _shiftable(self) -> bool:
        return not self._scoring() and not self._foreign_layers()

    @property
    def is_croppable(self) -> bool:
        return self.budget is None

    def kept_positions(self, layer: int) -> Tensor:
        """(rows, kv_heads, slots): the position in the text of each token that the layer holds; -1 in empty slots."""
        stores = self._stores()
        store = stores[self._checked_index(layer)] if layer < len(stores) or self._plan else None
        if not isinstance(store, Evicting) or not store.rows:
            return torch.zeros(0, 0, 0, dtype=torch.long)
        return store.columns()

    @contextmanager
    def prompt(self) -> Iterator["CompressedCache"]:
        """Forward passes inside the block are chunks of one prompt, which is compressed at its end."""
        self._holding = True
        try:
            yield self
            if self._held_step is not None:
                self._compress(self._held_step)
        finally:
            self._holding, self._held_step = False, None

    def _wants_seam(self, step: Step) -> bool:
        return True

    def _begin(self, step: Step) -> None:
        step.entry.attachment.require_seam("CompressedCache")
        if step.prefix and step.cache is self:
            raise CacheError("an encoder-decoder takes EncoderDecoderCache(CompressedCache(...), DynamicCache())")
        super()._begin(step)
        self._reads = ()
        if self._scoring() and self._listener is None:
            step.memo["real"] = step.padding_mask(self.get_seq_length() + step.tokens.shape[1])

    def _update(
        self, store: Any, keys: Tensor, values: Tensor, index: int, options: Options, frame: FrameType | None
    ) -> Pair:
        if self._step is None or torch.compiler.is_compiling():
            raise CacheError(
                "CompressedCache needs its model to be attached, and not compiled; call kvcompat.attach(model)"
            )
        finish(self._step)
        store.append(keys, values)
        layer = CompressedLayer(store, self._step, partial(self._observe, index, store))
        pair: Pair = layer.deferred(keys, values, store.seen)
        return pair

    def _observe(self, index: int, store: Evicting, call: Call, keys: Tensor | None) -> None:
        self._reads += ((id(call.module), index),)
        if index in call.step.memo:  # later layers may read the same keys
            return
        call.step.memo[index] = True
        if self._listener is not None:
            self._listener(index, store, call, keys)
        elif self._method.queries != 0 and "real" in call.step.memo:
            if keys is not None:
                raise CacheError(
                    "this model changes its keys between the cache and its attention, so they cannot be scored by "
                    "queries; use the method kvzip, keydiff, knorm or streaming"
                )
            store.scale = call.scale
            store.note("queries", call.query, self._method.queries)

    def _end(self, step: Step) -> None:
        finish(step)
        if "real" not in step.memo:
            return
        if not self._evicting():
            raise CacheError("this model has no layer of plain keys and values to compress; use DynamicCache")
        if self._method.replays:
            replay.note_inputs(self._evicting()[0], step)
        prompt = step.request.length if step.request is not None else 0
        if self._holding:
            self._held_step = step
        elif self.get_seq_length() >= prompt:
            self._compress(step, whole=step.tokens.shape[1] > 1 or self.get_seq_length() == prompt)

    def _targets(self, stores: list[Evicting], real: Tensor | None, whole: bool, shards: Shards) -> Targets | None:
        """Each row's slots a head, None for a row that keeps all; or None if no eviction is due."""
        first = stores[0]
        tail = first.sides[0].length
        if self.keep is not None:
            lengths = [tail] * first.rows if real is None else real.sum(1).tolist()
            return [max(int(self.keep * each), 1) if each > self._method.window else None for each in lengths]
        assert self.budget is not None
        slack = self.budget // 8  # evicting more than is due spares the next steps an eviction each
        # On a schedule where it matters when a token leaves the tail, so that no row decides that for another.
        if self.bits is not None or self._method.replays:
            return [self.budget - slack] * first.rows if whole or tail > slack else None
        bodies = [store.body for store in stores if isinstance(store.body, Ragged)]
        slots = [sum(sum(body.counts[row // first.fanout]) for body in bodies) for row in range(first.rows)]
        everywhere = shards.gather(slots) if self.allocation == "shared" else [slots]
        heads = sum(store.heads[0] for store in stores) * len(everywhere)
        held = [sum(row) / heads for row in zip(*everywhere, strict=True)]
        if max(held) + tail <= self.budget:
            return None
        fresh = [tail] * first.rows if real is None else real[:, -tail:].sum(1).tolist()
        over = [old + new > self.budget for old, new in zip(held, fresh, strict=True)]
        return [self.budget - (0 if whole else slack) if each else None for each in over] if any(over) else None

    def _compress(
        self, step: Step | None, whole: bool = True, known: list[Tensor] | None = None
    ) -> list[Tensor] | None:
        """Evict if it is due. Returns the scores that a costly method builds on, which may be given as `known`."""
        stores, real, method = self._evicting(), step.memo["real"] if step else None, self._method
        shards = Shards.of(step.entry.model, stores[0].heads[0]) if step else Shards()
        targets = self._targets(stores, real, whole, shards)
        if targets is None:
            return None
        with torch.no_grad():
            if known is not None:
                method = method._replace(tally=None)
            elif step and method.replays and (self.budget is not None or (any(targets) and self.keep != 1)):
                known = replay.scores(stores, step, real, self._prompts)
            allocation = across(shards, ALLOCATIONS[self.allocation], method.pooled and self.allocation != "shared")
            chosen = choose(stores, method, allocation, targets, real, known)
        carries = self.budget is not None and (method.replays or method.tally is not None)
        for store, (kept, scores) in zip(stores, chosen, strict=True):
            store.evict(kept, scores if carries else None, None if self.bits is None else Precision(self.bits, *GROUPS))
            if self.budget is None or not method.queries:
                store.notes = {}
        return [scores for _, scores in chosen]
