"""The first forward pass of `generate`, without the work that its rows have in common, and without their padding."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from kvcompat.adapters import plan
from kvcompat.adapters.inputs import CACHE_NAMES, columns_of, media_in, new_tokens, repeat_rows, rows_of, unpadded
from kvcompat.adapters.upstream import Inputs, Output
from kvcompat.attaching.step import Runner
from kvcompat.caches import stacking
from kvcompat.caches.base import Cache
from kvcompat.reuse.codes import PAD, common_start, left_padding
from kvcompat.reuse.record import Record
from kvcompat.storage.layer import WORTH_SHARING
from kvcompat.storage.tensors import Rows


def pass_cost(device: torch.device) -> int:
    """About how many tokens take as long as one more forward pass."""
    return 48 if device.type == "cpu" else 1024


@dataclass
class Prefill:
    """How to compute a prompt. By default, in one pass over the inputs that `generate` has prepared."""

    copies: int = 1
    """Compute one of each run of this many equal rows: the beams or samples of a prompt."""
    text: Tensor | None = None
    """The codes of those rows, if they are plain text and the inputs have all of it.

    The cache then holds one unpadded row that all of them start with, or nothing.
    """
    chunk_size: int | None = None
    drafts: int = 0
    """How many drafted tokens follow the prompt, in assisted decoding."""
    evicts: bool = False
    """Whether the cache takes each chunk as a prompt. They are counted from the end, so padding does not move them."""

    def run(self, runner: Runner, inputs: Inputs, cache: Cache) -> Output:
        state = cache.kv_state
        record, state.record = state.record, Record(rescaled=state.record.rescaled)  # it has the prompt already
        try:
            once = rows_of(inputs, slice(None, None, self.copies)) if self.copies > 1 else inputs
            output = self._in_chunks(runner, once, cache) if self.text is None else self._by_rows(runner, once, cache)
            if self.copies > 1:
                repeat_rows(output, self.copies)
                state.select(Rows.repeated(state.rows, self.copies))
        finally:
            state.record, record.rescaled = record, state.record.rescaled
        return output

    def _in_chunks(self, runner: Runner, inputs: Inputs, cache: Cache, first_size: int = 0) -> Output:
        tokens = new_tokens(inputs)
        assert tokens is not None
        count, prompt = tokens.shape[1], tokens.shape[1] - self.drafts
        cuts = [*range(self.chunk_size or prompt, prompt, self.chunk_size or 1)]
        cuts = [cut for cut in ([prompt - cut for cut in reversed(cuts)] if self.evicts else cuts) if cut >= first_size]
        cuts += [prompt] if self.drafts and cache.kv_policy.acts_on_prompt else []
        if not cuts:
            return runner.run(inputs, cache)
        logits = tokens
        for start, stop in pairwise([0, *cuts, count]):
            media = media_in(inputs) if start else {}
            if self.evicts:
                runner.prompt_length = cache.get_seq_length() + stop - start
            output = runner.run(
                {name: each for name, each in columns_of(inputs, start, stop).items() if name not in media}, cache
            )
            if start == prompt:
                output["logits"] = torch.cat([logits, output.logits], 1)
            logits = output.logits[:, -1:].clone()
        return output

    def _by_rows(self, runner: Runner, inputs: Inputs, cache: Cache) -> Output:
        assert self.text is not None
        state, config, (rows, length) = cache.kv_state, runner.attached.model.config, self.text.shape
        seen, common, pads = state.seen, common_start(self.text), left_padding(self.text).tolist()
        shares = cache.kv_policy.shares_padded_rows(state) and not (any(pads) and plan.has_local_attention(config))
        if shares and (len(common) - seen) * (rows - 1) >= (pass_cost(common.device) if seen else WORTH_SHARING):
            self._in_chunks(runner, unpadded(inputs, common[seen:], seen), cache)
            if runner.lookahead is not None:  # so those tokens depend on the rest of each row
                state.reset()
        if state.seen:
            return self._after_common(runner, inputs, cache, pads)
        only_left = int((self.text == PAD).sum()) == sum(pads) and max(pads) < length
        apart = only_left and cache.kv_policy.shares_padded_rows(state) and not plan.has_chunked_attention(config)
        if apart and sum(pads) > rows * pass_cost(common.device):
            return self._row_by_row(runner, inputs, cache, pads)
        return self._in_chunks(runner, inputs, cache)

    def _after_common(self, runner: Runner, inputs: Inputs, cache: Cache, pads: list[int]) -> Output:
        """Every row reads the one that the cache holds, from the end of its own padding on."""
        state = cache.kv_state
        rest = columns_of(inputs, state.seen, inputs["input_ids"].shape[1])
        if any(pads):
            stores = [store for store in state.stores() if store.rows]
            for store in stores:
                store.share()
            state.select(Rows.repeated(1, len(pads)))
            for store in stores:
                store.shift = tuple(pads)
        return self._in_chunks(runner, rest, cache, first_size=max(pads) + 1)

    def _row_by_row(self, runner: Runner, inputs: Inputs, cache: Cache, pads: list[int]) -> Output:
        state, parts, logits = cache.kv_state, [Cache() for _ in pads], []
        for part, ids, pad in zip(parts, inputs["input_ids"], pads, strict=True):
            part.kv_state.follow(list(state.planned))
            output = self._in_chunks(runner, unpadded(inputs, ids[pad:], 0), part)
            logits.append(output.logits[:, -1:].clone())
        for index, stores in enumerate(zip(*(part.kv_state.stores() for part in parts), strict=True)):
            if index == len(state.layers):  # the cache has no config, or the model adds layers for its loops
                state.layers.append(state.make_layer(stores[0].sliding_window))
            stacking.fill_layer(state.layers[index].store, list(stores), inputs["input_ids"].shape[1])
            for store in stores:
                store.reset()
        if runner.lookahead is not None:
            runner.lookahead = 0, state.seen
        output["logits"] = torch.cat(logits)
        output[next(name for name in output if name in CACHE_NAMES)] = cache
        return output
