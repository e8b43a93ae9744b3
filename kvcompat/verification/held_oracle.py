"""The oracle of the caches that quantise or evict. It judges in two parts, so that neither needs a loose tolerance.

A plain cache takes the same steps, but gives their queries what the lossy cache held: the logits must be the same.
The plain cache so has the true keys and values, and what the lossy one held must be near those.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor, nn

from kvcompat.adapters.layer import Layer
from kvcompat.adapters.upstream import Inputs, StockCache
from kvcompat.attaching.compressed import CompressedCache
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.encoder_decoder import EncoderDecoderCache
from kvcompat.caches.quantized import QuantizedCache
from kvcompat.storage.layer import dense
from kvcompat.storage.tensors import Pair
from kvcompat.verification.oracle import Oracle, edited, hiding
from kvcompat.verification.precision import Precision
from kvcompat.verification.steps import Diverged, Held, Step
from kvcompat.verification.subject import Source, Subject


def bits_of(cache: StockCache) -> tuple[int, int] | None:
    """The bits of a quantised cache's keys and values. transformers keeps them on the cache or on its layers."""
    stated = (getattr(each, name, None) for each in (cache, *_stock_layers(cache)) for name in ("nbits", "bits"))
    bits = next(filter(None, stated), None)
    return (bits, bits) if isinstance(bits, int) else bits


def _stock_layers(cache: StockCache) -> list[object]:
    return list(vars(cache).get("layers", ()))[:1]


class _Replay(DynamicCache):
    """A plain cache, whose `update` returns what `substitute` makes of the true keys and values."""

    has_own_update = True
    substitute: Callable[[int, Tensor, Tensor], Pair]

    def update(  # type: ignore[override]
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Inputs, **kwargs: Inputs
    ) -> Pair:
        return self.substitute(layer_idx, *super().update(keys, values, layer_idx, *args, **kwargs))


class HeldOracle(Oracle):
    """Replays steps that say what the cache held. Its subclasses find that out."""

    def __init__(self, subject: Subject, cache: StockCache) -> None:
        super().__init__(subject)
        self.cache, (key_bits, value_bits) = cache, bits_of(cache) or (None, None)
        refits = isinstance(cache, CompressedCache) and cache.kv_policy.scoring.refits
        self.precisions = Precision("keys", key_bits), Precision("values", value_bits, refits)
        self._held: dict[int, Held] = {}
        self._extents: dict[tuple[int, str], float] = {}

    def logits(self, steps: list[Step], source: Source) -> list[Tensor]:
        if not any(step.is_shifted for step in steps):
            return list(self._replay(steps, source))
        rows = [list(self._replay([step.row(row) for step in steps], source)) for row in range(len(steps[-1].ids))]
        return [torch.cat(each) for each in zip(*rows, strict=True)]

    def _replay(self, steps: list[Step], source: Source) -> Iterator[Tensor]:
        subject, plain = self.subject, _Replay(config=self.subject.model.config)
        plain.kv_state.is_scratch = True
        cache = EncoderDecoderCache(plain, DynamicCache()) if subject.encodes else plain
        for step in steps:
            if step.start and step.parents != list(range(len(step.ids))):
                cache.reorder_cache(torch.tensor(step.parents, device=step.ids.device))
            logits = self._take(step, cache, plain, source)
            if step.logits is not None:
                yield logits[:, -step.logits.shape[1] :]

    def _take(self, step: Step, cache: StockCache, plain: _Replay, source: Source) -> Tensor:
        evicts = any(held.evicted.any() for held in step.held.values())
        readers = self.cache.kv_state.readers if evicts else ()
        # A module may read another's layer, or several in turn.
        layers = {module: cycle([layer for reader, layer in readers if reader == module]) for module, _ in readers}

        def hide(module: nn.Module, keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            held = step.held[next(layers[id(module)])]
            evicted = nn.functional.pad(held.evicted, (0, step.stop - held.stop))[:, :, None, -mask.shape[3] :]
            return keys, values, hiding(mask, evicted.repeat_interleave(mask.shape[1] // evicted.shape[1], 1))

        plain.substitute = lambda layer, keys, values: self._substitute(step, layer, (keys, values))
        with edited([each for each in self.subject.attentions if id(each) in layers], hide):
            logits: Tensor = self.subject.cached(cache, step, source).logits
        return logits

    def _substitute(self, step: Step, layer: int, true: Pair) -> Pair:
        """The true keys and values of a layer's last columns, with those that the cache held in their place."""
        for precision, own in zip(self.precisions, true, strict=True):
            key, finite = (layer, precision.name), own.nan_to_num(0).float()
            self._extents[key] = max(self._extents.get(key, 0), float(finite.max() - finite.min()))
        if (held := step.held.get(layer)) is None:
            return true
        stop, result = min(held.stop, step.stop), (true[0].clone(), true[1].clone())
        first = max(step.stop - true[0].shape[2], held.stop - held.keys.shape[2])
        columns = torch.arange(first, max(first, stop), device=held.keys.device)
        kept = ~held.evicted[:, :, columns - held.stop] & (step.mask.to(columns.device)[:, None, columns] != 0)
        for precision, own, lossy in zip(self.precisions, result, held[:2], strict=True):
            lossy, right = lossy[:, :, columns - held.stop], own[:, :, columns - step.stop]
            extent = self._extents[layer, precision.name]
            if fault := precision.fault(lossy, right, kept, extent, self.subject.tolerance):
                raise Diverged(f"the {precision.name} that layer {layer} holds {fault}", step.number)
            own[:, :, columns - step.stop] = lossy.where(kept[..., None], right)
        return result


class StoreOracle(HeldOracle):
    """For our own lossy caches, whose layers it reads before each forward pass."""

    def __init__(self, subject: Subject, cache: QuantizedCache | CompressedCache) -> None:
        super().__init__(subject, cache)
        self._passes: list[tuple[int, dict[int, Held]]] = []
        cache.kv_state.before_pass = self._before_pass

    def before_step(self) -> None:
        self._held, self._passes = self._read(), []

    def _before_pass(self) -> None:
        self._passes.append((self.cache.get_seq_length(), self._read() if self._passes else {}))

    def _read(self) -> dict[int, Held]:
        layers = {}
        for index, layer in enumerate(self.cache.kv_state.layers):
            if isinstance(layer, Layer) and (seen := layer.store.seen):
                keys, values = dense(layer.store.segmented(), 0, seen)
                evicted = keys.new_zeros(*keys.shape[:2], seen + 1, dtype=torch.bool)
                if isinstance(self.cache, CompressedCache):  # empty slots go to a spare column
                    evicted = ~evicted.scatter_(2, self.cache.kept_positions(index).to(keys.device) + 1, True)
                layers[index] = Held(keys, values, evicted[..., 1:], seen)
        return layers

    def after_step(self, step: Step) -> list[Step]:
        """An attached model may feed a prompt in several passes, and the cache may evict between them."""
        for index, held in self._held.items() if step.start else ():
            step.held[index] = held.part(step.parents, slice(step.start), min(step.start, held.stop))
        parts, rows = [step], list(range(len(step.ids)))
        for start, layers in self._passes[1:] if not step.is_shifted else ():
            later = replace(parts[-1], start=start, parents=rows, held={})
            for index, held in layers.items():
                later.held[index] = held.part([row * len(held.keys) // len(rows) for row in rows], slice(start), start)
            parts[-1:] = parts[-1].until(start), later
        return parts


class UpdateOracle(HeldOracle):
    """For a quantised cache of another library, which shows what it holds only in what its `update` returns."""

    def __init__(self, subject: Subject, cache: StockCache) -> None:
        super().__init__(subject, cache)
        update = cache.update

        def noting(keys: Tensor, values: Tensor, layer_idx: int, *args: object, **kwargs: object) -> Pair:
            pair: Pair = update(keys, values, layer_idx, *args, **kwargs)
            evicted = torch.zeros_like(pair[0][..., 0], dtype=torch.bool)
            self._held[layer_idx] = Held(pair[0].clone(), pair[1].clone(), evicted, 0)
            return pair

        cache.update = noting

    def before_step(self) -> None:
        self._held = {}

    def after_step(self, step: Step) -> list[Step]:
        step.held = {index: held._replace(stop=step.stop) for index, held in self._held.items()}
        return [step]


def held_oracle(subject: Subject, cache: StockCache) -> HeldOracle | None:
    """None unless the cache quantises or evicts."""
    if isinstance(cache, QuantizedCache | CompressedCache):
        return StoreOracle(subject, cache)
    return UpdateOracle(subject, cache) if bits_of(cache) else None
