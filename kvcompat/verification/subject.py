"""`Subject`: the model under test, and the inputs that the checks give it."""

import torch
from torch import Tensor

from kvcompat.adapters import attention, models, plan
from kvcompat.adapters.loading import Calls
from kvcompat.adapters.upstream import Inputs, Model, Output, StockCache
from kvcompat.attaching.models import is_attached
from kvcompat.verification.steps import Step

COMPARED = 24
"""Of a longer step, only this many last tokens have their logits compared, which bounds the memory."""

Source = dict[str, Tensor]
"""The input of an encoder; empty for a model that has none."""


class Subject:
    def __init__(self, model: Model, tolerance: float) -> None:
        self.model, self.tolerance, self.calls = model, tolerance, Calls(model)
        self.is_attached = is_attached(model)
        self.encodes = bool(getattr(model.config, "is_encoder_decoder", False))
        self._offset_keepers = models.position_offsets(model)
        self.last_position = plan.learned_positions(model)
        self.stable_positions = plan.stable_positions(model.config)
        decoder, config = model.get_decoder() if self.encodes else model, plan.text_config(model.config)
        self.embeddings = models.token_embeddings(decoder) or model.get_input_embeddings()
        self.attentions = [each for each in decoder.modules() if attention.uses_interface(each)]
        special = {
            value
            for each in (model.config, config)
            for name, value in vars(each).items()
            if "token_i" in name and isinstance(value, int)
        }
        size = min(self.embeddings.weight.shape[0], getattr(config, "vocab_size", None) or 2**31, 30_000)
        self._vocabulary = torch.tensor([token for token in range(3, size) if token not in special])

    def tokens(self, rows: int, length: int, seed: int) -> Tensor:
        picks = torch.randint(len(self._vocabulary), (rows, length), generator=torch.Generator().manual_seed(seed))
        return self._vocabulary[picks].to(self.model.device)

    def source(self, rows: int, seed: int) -> Source:
        config, model = self.model.config, self.model
        if not self.encodes:
            return {}
        if model.main_input_name == "input_ids":
            return {"input_ids": self.tokens(rows, 7, seed + 100)}
        shape = rows, config.num_mel_bins, 2 * config.max_source_positions
        features = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return {model.main_input_name: features.to(model.device, model.dtype)}

    def inputs(self, ids: Tensor, mask: Tensor, start: int, source: Source, with_positions: bool = False) -> Inputs:
        """The arguments of `forward` for the columns of `ids` from `start` on. Padded rows always get positions."""
        for module in () if start else self._offset_keepers:  # which still have the offsets of another batch
            module.rope_deltas = None
        inputs: Inputs = self.calls.last_logits(COMPARED) if ids.shape[1] - start > COMPARED else {}
        if self.encodes:
            copies = {name: each.repeat_interleave(len(ids) // len(each), 0) for name, each in source.items()}
            return {**inputs, **copies, "decoder_input_ids": ids[:, start:]}
        inputs |= {"input_ids": ids[:, start:], "attention_mask": mask}
        if "position_ids" in self.calls.parameters and (with_positions or not mask.all()):
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, start:]
        return inputs

    def uncached(self, ids: Tensor, mask: Tensor, source: Source, count: int) -> Tensor:
        """The logits of the last `count` columns."""
        inputs = self.inputs(ids, mask, 0, source)
        inputs |= self.calls.last_logits(count) if ids.shape[1] > COMPARED else {}
        logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits[:, -count:]

    def cached(self, cache: StockCache, step: Step, source: Source) -> Output:
        """The step's forward pass."""
        ids, mask, start = step.ids, step.mask, step.start
        inputs = self.inputs(ids, mask, start, source, step.is_generated)
        if is_static(decoder_cache(cache)):
            inputs |= self.calls.cache_position(start, ids.shape[1], ids.device)
        if mask.all() and self._offset_keepers:  # it would make positions for every column of the mask
            inputs.pop("attention_mask", None)
        elif not models.counts_tokens(cache):  # a purely recurrent model takes the mask of the new tokens
            inputs["attention_mask"] = mask[:, start:]
        return self.model(**inputs, **self.calls.cached(cache))


def decoder_cache(cache: StockCache) -> StockCache:
    """The cache itself, or the part of an `EncoderDecoderCache` that grows."""
    return getattr(cache, "self_attention_cache", cache)


def is_static(cache: StockCache) -> bool:
    return any(name in kind.__name__ for kind in type(cache).__mro__ for name in ("Static", "Hybrid"))
