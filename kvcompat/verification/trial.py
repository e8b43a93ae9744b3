"""Drive one cache through a model, and compare every step with the uncached forward pass."""

from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters import attention, models, plan
from kvcompat.adapters.inputs import CACHE_NAMES
from kvcompat.adapters.loading import Calls
from kvcompat.attaching.models import is_attached
from kvcompat.caches.rolling import RollingCache, SinkCache
from kvcompat.verification.oracle import Evictions


class Diverged(Exception):
    pass


class NotApplicable(Exception):
    pass


class PastLastPosition(Exception):
    pass


class Subject:
    """A model, and the inputs beside the decoder's tokens that it needs."""

    def __init__(self, model: Any, tolerance: float) -> None:
        self.model, self.tolerance, self.calls = model, tolerance, Calls(model)
        self.config = plan.text_config(model.config)
        self.encodes = bool(getattr(model.config, "is_encoder_decoder", False))
        self.keeps_offsets = bool(models.position_offsets(model))
        self.last_position = plan.learned_positions(model)
        decoder = model.get_decoder() if self.encodes else model
        self.embeddings = models.token_embeddings(decoder) or model.get_input_embeddings()
        self.attentions = [each for each in decoder.modules() if attention.uses_interface(each)]
        special = {
            value
            for config in (model.config, self.config)
            for name, value in vars(config).items()
            if "token_i" in name and isinstance(value, int)
        }
        size = min(self.embeddings.weight.shape[0], getattr(self.config, "vocab_size", None) or 2**31, 30_000)
        self.vocabulary = torch.tensor([token for token in range(3, size) if token not in special])

    def tokens(self, rows: int, length: int, seed: int) -> Tensor:
        picks = torch.randint(len(self.vocabulary), (rows, length), generator=torch.Generator().manual_seed(seed))
        return self.vocabulary[picks].to(self.model.device)

    def source(self, rows: int, seed: int) -> dict[str, Tensor]:
        """The input of an encoder."""
        config, model = self.model.config, self.model
        if not self.encodes:
            return {}
        if model.main_input_name == "input_ids":
            return {"input_ids": self.tokens(rows, 7, seed + 100)}
        shape = rows, config.num_mel_bins, 2 * config.max_source_positions
        features = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return {model.main_input_name: features.to(model.device, model.dtype)}

    def inputs(self, ids: Tensor, mask: Tensor, start: int, source: dict[str, Tensor]) -> dict[str, Any]:
        if self.encodes:
            copies = {name: each.repeat_interleave(len(ids) // len(each), 0) for name, each in source.items()}
            return {**copies, "decoder_input_ids": ids[:, start:]}
        inputs = {"input_ids": ids[:, start:], "attention_mask": mask}
        if "position_ids" in self.calls.parameters and not mask.all():
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, start:]
        return inputs


class Trial:
    def __init__(self, subject: Subject, cache: Any) -> None:
        self.subject, self.cache = subject, cache
        self.evictions = Evictions(cache, is_attached(subject.model))
        self.step, self.error = 0, 0.0

    def feed(self, ids: Tensor, start: int, source: dict[str, Tensor], mask: Tensor | None = None) -> None:
        """Give the model the columns of `ids` from `start` on."""
        subject, mask = self.subject, torch.ones_like(ids) if mask is None else mask
        self.expect(start, mask)
        extra = subject.calls.cache_position(start, ids.shape[1], ids.device) if _is_static(self.cache) else {}
        inputs = subject.inputs(ids, mask, start, source)
        if mask.all() and subject.keeps_offsets:  # it would make positions for every column of the mask
            inputs.pop("attention_mask", None)
        elif not models.counts_tokens(self.cache):  # a purely recurrent model takes the mask of the new tokens
            inputs["attention_mask"] = mask[:, start:]
        output = subject.model(**inputs, **subject.calls.cached(self.cache), **extra)
        self.compare(output.logits, self.uncached(ids, mask, source)[:, start:], mask[:, start:])
        self.check_cache(output, ids.shape[1])
        self.step += 1

    def expect(self, start: int, mask: Tensor) -> None:
        if mask.shape[1] > self.subject.last_position:
            raise PastLastPosition
        self.evictions.before_step(start, mask != 0)
        own = self.evictions.cache
        rolls = isinstance(own, RollingCache) and (self.subject.encodes or not self.subject.attentions)
        if self.evictions and (isinstance(own, SinkCache) or rolls):
            raise NotApplicable("past its window, no uncached forward pass equals this cache in this model")

    def uncached(self, ids: Tensor, mask: Tensor, source: dict[str, Tensor]) -> Tensor:
        with self.evictions.applied(self.subject.attentions):
            logits: Tensor = self.subject.model(**self.subject.inputs(ids, mask, 0, source), use_cache=False).logits
        return logits

    def compare(self, got: Tensor, right: Tensor, real: Tensor) -> None:
        if got.shape != right.shape:
            raise Diverged(f"the logits have shape {tuple(got.shape)}, not {tuple(right.shape)}")
        got, right = (each[real.to(each.device) != 0] for each in (got, right))
        if right.isnan().any():
            raise NotApplicable("the uncached logits are NaN")
        error = distance(got, right)
        self.error = max(self.error, error)
        if error > self.subject.tolerance:
            raise Diverged("the logits differ from the uncached ones")

    def check_cache(self, output: Any, length: int) -> None:
        returned = next((output[name] for name in output if name in CACHE_NAMES), None)
        if returned is not None and returned is not self.cache:
            raise Diverged(
                f"the model returned a {type(returned).__name__}, not the cache that it was given; if it takes only "
                "tuples, convert with to_legacy_cache() and from_legacy_cache()"
            )
        if models.counts_tokens(self.cache) and int(self.cache.get_seq_length()) < length:
            raise Diverged(f"the cache counts {int(self.cache.get_seq_length())} tokens, not {length}: it is not used")


def distance(got: Tensor, right: Tensor) -> float:
    """The largest distance between two vectors of logits, relative to the spread of the right one."""
    usable = right > torch.finfo(torch.float16).min  # a model may rule tokens out
    gap, spread = (_centred(each, usable).norm(dim=-1) for each in (got.float() - right.float(), right.float()))
    return float((gap / spread.clamp(min=1e-12)).nan_to_num(nan=torch.inf).max())


def _centred(logits: Tensor, usable: Tensor) -> Tensor:
    logits = logits.where(usable, 0)
    return (logits - logits.sum(-1, keepdim=True) / usable.sum(-1, keepdim=True)).where(usable, 0)


def _is_static(cache: Any) -> bool:
    cache = getattr(cache, "self_attention_cache", cache)
    return any(name in kind.__name__ for kind in type(cache).__mro__ for name in ("Static", "Hybrid"))
