"""The policy of a `CompressedCache`: when to evict, and how many tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from kvcompat.adapters.arguments import whole_number
from kvcompat.adapters.attention import AttentionCall
from kvcompat.adapters.layer import DynamicLayer, Layer
from kvcompat.adapters.shards import Shards
from kvcompat.adapters.upstream import Inputs
from kvcompat.caches import repetition
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.evicted import EvictedView, release_transformed
from kvcompat.caches.policy import Policy
from kvcompat.caches.quantized import Bits, checked_bits, quant_config
from kvcompat.caches.state import CacheState, Step
from kvcompat.compression import encoding, methods, sizes
from kvcompat.compression.budgets import ALLOCATIONS, across
from kvcompat.compression.choice import choose
from kvcompat.compression.evidence import Scorer
from kvcompat.compression.methods import Method
from kvcompat.compression.scorers.kvzip import Prompts
from kvcompat.errors import CacheError
from kvcompat.storage.codec import QuantConfig
from kvcompat.storage.growing import GrowingTail
from kvcompat.storage.layer import Encoder, LayerStore
from kvcompat.storage.tail import despite_interrupt
from kvcompat.storage.tensors import Pair

GROUP_SIZE = 64
"""With `bits`: the tokens that share the scale of a key's channel, and the channels that share that of a value."""
WIDE_GROUP_SIZE = 128
"""The same with `ratio`, or for a method that refits: there the bytes of more scales are better spent on tokens."""
MIN_CHUNK = 16
NEEDS_ATTACH = "CompressedCache needs its model to be attached, and not compiled; call kvcompat.attach(model)"

Targets = list[int | None]
"""For each row, the slots that a head keeps on average; None if the row keeps all."""


@dataclass(frozen=True, kw_only=True)
class EvictionPolicy(Policy):
    """The fields are the arguments of `CompressedCache`."""

    method: str | Scorer | None
    """None in a loaded cache whose scorer was a function, which a file cannot hold."""
    keep: float | None = None
    budget: int | None = None
    ratio: float | None = None
    bits: Bits | None = None
    allocation: str | None = None
    prompts: list[list[int]] = field(default_factory=lambda: [[], []])
    """The token ids of `kvzip.Prompts`."""

    lossless = False
    runs_compiled = False
    acts_on_prompt = True

    def __post_init__(self) -> None:
        keep, ratio, allocation = self.keep, self.ratio, self.allocation or self.scoring.allocation
        if [keep, self.budget, ratio].count(None) != 2:
            raise CacheError(
                "give either keep, a share of the prompt; or budget, a number of tokens; or ratio, how many times "
                "smaller than in bfloat16; and only one of them"
            )
        if ratio is not None and not (_is_number(ratio) and 1 <= ratio < math.inf):
            raise CacheError(f"ratio is how many times smaller the cache gets, so it must be 1 or more, not {ratio!r}")
        if keep is not None and not (_is_number(keep) and 0 < keep <= 1):
            raise CacheError(f"keep is the share of the prompt that stays, so it must be in (0, 1], not {keep!r}")
        if allocation not in ALLOCATIONS:
            raise CacheError(f"unknown allocation {allocation!r}; use one of {', '.join(ALLOCATIONS)}")
        bits = sizes.bits_for(ratio) if self.bits is None and ratio is not None else self.bits
        vars(self).update(
            ratio=None if ratio is None else float(ratio),
            keep=None if keep is None else float(keep),
            budget=None if self.budget is None else whole_number(self.budget, "budget", 1),
            bits=None if bits is None else checked_bits(bits, "bits"),
            allocation=allocation,
        )

    @property
    def scoring(self) -> Method:
        return methods.find(_lost_scorer if self.method is None else self.method)

    def settings(self, state: CacheState) -> dict[str, object]:
        is_spent = callable(self.method) and not self.will_evict(state)
        return super().settings(state) | ({"method": None} if is_spent else {})

    def new_layer(self, window: int | None) -> Layer:
        """The masks have a column for every token, so the tail applies no window."""
        return DynamicLayer(LayerStore(GrowingTail(), window, False))

    @property
    def takes_drafts(self) -> bool:
        return self.budget is None

    @property
    def chunk_size(self) -> int | None:
        """An eviction holds the old spans, the new ones, the chunk and its queries. They must fit in three budgets."""
        return None if self.budget is None else max(self.budget // 4, MIN_CHUNK)

    def will_evict(self, state: CacheState) -> bool:
        first = state.first_store()
        return self.budget is not None or first is None or not first.is_evicted

    def shares_padded_rows(self, state: CacheState) -> bool:
        return not self.will_evict(state) and not state.natives()

    def only_appends(self, state: CacheState) -> bool:
        return not self.will_evict(state) or self.scoring.queries == 0

    def may_cut_evicted(self, state: CacheState, length: int, prompt_length: int) -> bool:
        """Another question about the same text: most of both is shared, and no query has chosen what was kept."""
        first = state.first_store()
        compressed = first.spans[0].stop if first is not None and first.is_evicted else 0
        # A sliding layer has dropped what had left its window, which the cut would bring back into it.
        windows = [store.sliding_window for store in state.stores() if store.sliding_window]
        if any(compressed >= each and compressed - length > (0 if self.keep == 1 else each // 16) for each in windows):
            return False
        return self.scoring.queries == 0 and 2 * length > max(compressed, prompt_length)

    def begin(self, state: CacheState, context: ForwardContext) -> Step:
        context.require_backend("CompressedCache")
        if context.signature.prefix and state.cross is None:
            raise CacheError("an encoder-decoder takes EncoderDecoderCache(CompressedCache(...), DynamicCache())")
        return EvictionStep(self, context, self.will_evict(state) and not state.is_scratch)

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        raise CacheError(NEEDS_ATTACH)

    def targets(
        self, stores: list[LayerStore], non_pad_mask: Tensor | None, whole: bool, shards: Shards
    ) -> Targets | None:
        """None if no eviction is due. `whole` says that a prompt has ended, and not a decoding step."""
        first = stores[0]
        rows, tail = first.rows, first.seen - first.tail.offset
        if self.budget is None:
            keep, lengths = self.keep or self._share(first), _lengths(first, non_pad_mask)
            return [max(int(keep * each), 1) if each > self.scoring.window else None for each in lengths]
        slack = self.budget // 8  # evicting more than is due spares the next steps an eviction each
        # On a schedule where it matters when a token leaves the tail, so that no row decides that for another.
        if self.bits is not None or self.scoring.repeats:
            return [self.budget - slack] * rows if whole or tail > slack else None
        spans = [span for store in stores for span in store.spans]
        slots = [_slots(stores, row) for row in range(rows)]
        everywhere = shards.gather(slots) if self.allocation == "shared" else [slots]
        heads = sum(span.kv_heads for span in spans) * len(everywhere) or 1
        held = [sum(row) / heads for row in zip(*everywhere, strict=True)]
        if max(held) + tail <= self.budget:
            return None
        fresh = [tail] * rows if non_pad_mask is None else non_pad_mask[:, -tail:].sum(1).tolist()
        over = [old + new > self.budget for old, new in zip(held, fresh, strict=True)]
        return [self.budget - (0 if whole else slack) if each else None for each in over] if any(over) else None

    def compress(self, state: CacheState, context: ForwardContext, whole: bool = True) -> None:
        """Evict, if that is due."""
        stores, method = [store for store in state.stores() if store.tail.rows], self.scoring
        non_pad_mask = context.batch.padding_mask() if context.batch.is_padded else None
        shards = Shards.of(context.model, (stores[0].heads or (0,))[0])
        if (targets := self.targets(stores, non_pad_mask, whole, shards)) is None:
            return
        repeated = None
        with torch.no_grad():
            if method.repeats and any(targets) and self.keep != 1:
                prompts = Prompts(*self.prompts)
                repeated = repetition.repeat(stores, context, non_pad_mask, prompts, targets, method.refits, shards)
            allocation = across(
                shards, ALLOCATIONS[str(self.allocation)], method.pooled and self.allocation != "shared"
            )
            resize = None if self.ratio is None else partial(self._resize, stores, non_pad_mask, shards)
            chosen = choose(stores, method, allocation, targets, non_pad_mask, repeated and repeated.scores, resize)
        carries, commits = self.budget is not None and (method.repeats or method.tally is not None), []
        for index, (store, (kept, scores)) in enumerate(zip(stores, chosen, strict=True)):
            encode = self._encoder(
                store, kept, repeated.references[index] if repeated else [None] * store.rows, non_pad_mask
            )
            commits.append(store.plan_seal(None, encode, kept, scores if carries else None))

        def commit() -> None:
            for store, each in zip(stores, commits, strict=True):
                each()
                if self.budget is None or not method.queries:
                    store.scorer_state = {}

        despite_interrupt(commit)

    def _config(self, store: LayerStore, row: int = 0) -> QuantConfig | None:
        """A head's first key draws much of the attention and is far from the others, so it is a group of its own."""
        group_size = WIDE_GROUP_SIZE if self.ratio is not None or self.scoring.refits else GROUP_SIZE
        return None if self.bits is None else quant_config(self.bits, group_size, int(not _slots([store], row)))

    def _encoder(
        self, store: LayerStore, kept: Tensor, references: list[encoding.References | None], non_pad_mask: Tensor | None
    ) -> Encoder:
        configs = [self._config(store, row) for row in range(store.rows)]
        return lambda *_: encoding.encode(store, kept, configs, references, non_pad_mask)

    def _share(self, store: LayerStore) -> float:
        """With `ratio`: about the share that stays. `_resize` makes it exact."""
        assert self.ratio is not None
        config = self._config(store)
        bits = 8 * store.tail.read()[0].itemsize if config is None else (config.key_bits + config.value_bits + 1) / 2
        return min(16 / bits / self.ratio, 1)

    def _resize(
        self,
        stores: list[LayerStore],
        non_pad_mask: Tensor | None,
        shards: Shards,
        row: int,
        guess: int,
        allocate: Callable[[int, int], list[Tensor]],
    ) -> int:
        """The slots a head that give this row the size that `ratio` asks for."""
        assert self.ratio is not None
        tokens, config = _lengths(stores[0], non_pad_mask)[row], self._config(stores[0])

        def size(slots: int) -> int:
            return sum(shards.gather(sizes.row_bytes(stores, row, allocate(slots, self.scoring.window), config)))

        wanted = sum(shards.gather(sizes.bfloat16_bytes(stores, tokens))) / self.ratio
        return sizes.slots_for(wanted, size, guess, tokens)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _slots(stores: list[LayerStore], row: int) -> int:
    """How many slots a row has in these layers' spans."""
    return sum([span.slots_by_row[row * span.rows // store.rows] for store in stores for span in store.spans])


def _lengths(store: LayerStore, non_pad_mask: Tensor | None) -> list[int]:
    return [store.seen] * store.rows if non_pad_mask is None else non_pad_mask.sum(1).tolist()


def _lost_scorer(evidence: object) -> Tensor:
    raise CacheError(
        "this cache was compressed by a scorer of your own, which its file does not hold, so it cannot compress "
        "another text; make a new CompressedCache for that"
    )


@dataclass
class EvictionStep:
    """One forward pass: it shows the scorer the queries, and evicts at its end."""

    policy: EvictionPolicy
    context: ForwardContext
    is_scored: bool
    observed: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.wanted_queries = self.policy.scoring.queries

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        if torch.compiler.is_compiling():
            raise CacheError(NEEDS_ATTACH)
        if self.context.transformed is not None:
            release_transformed(self.context)
        observe = partial(self._observe, state, index, store)
        return EvictedView(store, store.append(keys, values), self.context, observe).stand_ins(keys, values)

    def _observe(
        self, state: CacheState, index: int, store: LayerStore, call: AttentionCall, keys: Tensor | None
    ) -> None:
        state.readers = (*(state.readers if self.observed else ()), (id(call.module), index))
        if index in self.observed:  # later layers may read the same keys
            return
        self.observed.add(index)
        if state.query_hook is not None:
            state.query_hook(index, store, call, keys)
        elif self.is_scored and self.wanted_queries != 0:
            if keys is not None:
                raise CacheError(
                    "this model changes its keys between the cache and its attention, so they cannot be scored by "
                    "queries; use the method matching, kvzip, keydiff, knorm or streaming"
                )
            store.scale = call.scale
            store.remember("queries", call.query, self.wanted_queries)

    def finish(self, state: CacheState, context: ForwardContext) -> None:
        release_transformed(context)
        if not self.is_scored:
            return
        first, tokens = next((store for store in state.stores() if store.rows), None), context.tokens.shape[1]
        if first is None:
            raise CacheError("this model has no layer of plain keys and values to compress; use DynamicCache")
        if self.policy.scoring.repeats:
            repetition.remember_tokens(first, context)
        if state.open_prompt is not None:
            state.open_prompt[:] = [partial(self.policy.compress, state, context)]
        elif first.seen >= context.prompt_length:
            self.policy.compress(state, context, whole=tokens > 1 or first.seen == context.prompt_length)
