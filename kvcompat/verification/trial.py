"""Drive one cache through a model, and compare every step with an oracle."""

import torch
from torch import Tensor

from kvcompat.adapters import models
from kvcompat.adapters.inputs import CACHE_NAMES
from kvcompat.adapters.upstream import StockCache
from kvcompat.caches.base import Cache
from kvcompat.caches.rolling import RollingCache, SinkCache
from kvcompat.reuse.plan import Reuse
from kvcompat.verification.held_oracle import held_oracle
from kvcompat.verification.oracle import Oracle
from kvcompat.verification.sizes import Sizes
from kvcompat.verification.steps import Diverged, NotApplicable, PastLastPosition, Step
from kvcompat.verification.subject import COMPARED, Source, Subject, decoder_cache
from kvcompat.verification.window_oracle import RollingOracle, SinkOracle

NEW_TOKENS = 3
_PLAIN_DECODING = {
    "max_new_tokens": NEW_TOKENS,
    "min_new_tokens": NEW_TOKENS,
    "do_sample": False,
    "use_cache": True,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "cache_implementation": None,
    "pad_token_id": 0,
}


class Trial:
    """Steps are noted as they run, and compared together, so that one uncached pass can serve many."""

    def __init__(self, subject: Subject, cache: StockCache, sizes: Sizes) -> None:
        self.subject, self.cache, self.sizes = subject, cache, sizes
        self.oracle = _oracle_for(subject, decoder_cache(cache))
        self.step, self.error, self.detail = 0, 0.0, ""
        self._steps: list[Step] = []
        self._source: Source = {}

    @property
    def last_reuse(self) -> Reuse | None:
        return self.cache.last_reuse if isinstance(self.cache, Cache) else None

    def feed(self, ids: Tensor, start: int, source: Source, mask: Tensor | None = None) -> None:
        """Give the model the columns of `ids` from `start` on."""
        mask = torch.ones_like(ids) if mask is None else mask
        if ids.shape[1] > self.subject.last_position:
            raise PastLastPosition
        self.oracle.before_step()
        step = Step(self.step, ids.clone(), mask, start)
        output = self.subject.cached(self.cache, step, source)
        returned = next((output[name] for name in output if name in CACHE_NAMES), None)
        if returned is not None and returned is not self.cache:
            raise Diverged(
                f"the model returned a {type(returned).__name__}, not the cache that it was given; if it takes only "
                "tuples, convert with to_legacy_cache() and from_legacy_cache()"
            )
        self._check_length(ids.shape[1])
        self._rewind(start, source)
        step.logits = output.logits[:, -COMPARED:].clone()
        self._note(step)

    def generate(self, prompt: Tensor, source: Source, mask: Tensor | None = None, beams: int = 1) -> Tensor:
        """Call `generate` with the cache as it is. Returns the text of its last step."""
        subject, mask = self.subject, torch.ones_like(prompt) if mask is None else mask
        if prompt.shape[1] + NEW_TOKENS > subject.last_position:
            raise PastLastPosition
        self.compare()  # or else the oracle would run inside `generate`
        if subject.encodes:
            prompt = prompt.clone()
            prompt[:, 0] = subject.model.generation_config.decoder_start_token_id or 0

        def watch(ids: Tensor, scores: Tensor) -> Tensor:
            start, is_first = ids.shape[1] - 1, ids.shape[1] == prompt.shape[1]
            if is_first:
                start = self.last_reuse.reused if self.last_reuse else 0
                self._rewind(start, source)
            self._check_length(ids.shape[1])
            real = torch.ones_like(ids)
            real[:, : mask.shape[1]] = mask.repeat_interleave(len(ids) // len(mask), 0)
            step = Step(self.step, ids.clone(), real, start, scores[:, None].clone())
            step.is_generated, step.is_shifted = True, bool(is_first and start and not mask.all())
            self._note(step)
            self.oracle.before_step()
            return scores

        inputs = {**source, "decoder_input_ids": prompt} if subject.encodes else {"input_ids": prompt}
        inputs |= {} if subject.encodes else {"attention_mask": mask}
        options = {**inputs, subject.calls.generate_keyword: self.cache, **_PLAIN_DECODING}
        first = self.step
        self.oracle.before_step()
        subject.calls.generate(subject.model, **options, num_beams=beams, logits_processor=[watch])
        if self.step == first:
            raise NotApplicable("this model's generate does not show its steps to a logits processor")
        return self._steps[-1].ids

    def _check_length(self, length: int) -> None:
        if models.counts_tokens(self.cache) and (seen := int(self.cache.get_seq_length())) < length:
            raise Diverged(f"the cache counts {seen} tokens, not {length}: it is not used")

    def _rewind(self, start: int, source: Source) -> None:
        """Follow a rollback, a reset or a reuse to `start` tokens."""
        if self._steps and start < self._steps[-1].stop:
            self.compare()
            self._steps = [step.until(start) for step in self._steps if step.start < start]
        self._source = source

    def _note(self, step: Step) -> None:
        if step.start:
            before = self._steps[-1].ids.tolist()
            starts = step.ids[:, : step.start].tolist()
            step.parents = [
                row if before[row : row + 1] == [text] else before.index(text) if len(before) > 1 else 0
                for row, text in enumerate(starts)
            ]
        self._steps += self.oracle.after_step(step)
        self.step += 1

    def compare(self) -> None:
        """Judge the steps that have not been judged yet."""
        waiting = [(step, step.logits) for step in self._steps if step.logits is not None]
        try:
            rights = self.oracle.logits(self._steps, self._source) if waiting else []
        finally:
            for step, _ in waiting:
                step.logits = None
        for (step, got), right in zip(waiting, rights, strict=True):
            if got.shape != right.shape:
                raise Diverged(f"the logits have shape {tuple(got.shape)}, not {tuple(right.shape)}", step.number)
            real = step.mask[:, -got.shape[1] :].to(got.device) != 0
            got, right = got[real], right.to(got)[real]
            if right.isnan().any():
                raise NotApplicable("the oracle's logits are NaN")
            ruled_out = (got == -torch.inf) & step.is_generated
            if (~ruled_out).sum(1).min() > 1:
                self.error = max(self.error, distance(got, right.masked_fill(ruled_out, -torch.inf)))
            if self.error > self.subject.tolerance:
                raise Diverged("the logits differ from the oracle's", step.number)


def _oracle_for(subject: Subject, cache: StockCache) -> Oracle:
    if isinstance(cache, RollingCache):
        return (SinkOracle if isinstance(cache, SinkCache) else RollingOracle)(subject, cache)
    return held_oracle(subject, cache) or Oracle(subject)


def distance(got: Tensor, right: Tensor) -> float:
    """The largest distance between two vectors of logits, relative to the spread of the right one."""
    usable = right > torch.finfo(torch.float16).min  # a model may rule tokens out
    gap, spread = (_centred(each, usable).norm(dim=-1) for each in (got.float() - right.float(), right.float()))
    return float((gap / spread.clamp(min=1e-12)).nan_to_num(nan=torch.inf).max())


def _centred(logits: Tensor, usable: Tensor) -> Tensor:
    logits = logits.where(usable, 0)
    return (logits - logits.sum(-1, keepdim=True) / usable.sum(-1, keepdim=True)).where(usable, 0)
