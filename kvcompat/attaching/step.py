"""`Runner`: one forward pass of an attached model. If it fails, a cache of ours is left as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvcompat.adapters import attention, models, plan, release, upstream
from kvcompat.adapters.inputs import LAST_LOGITS, new_tokens
from kvcompat.adapters.upstream import Inputs, Output
from kvcompat.attaching import backend, recurrence, training
from kvcompat.attaching.attachment import AttachedModel
from kvcompat.attaching.replay import Replay
from kvcompat.caches.base import Cache
from kvcompat.caches.context import CURRENT, ForwardContext
from kvcompat.caches.state import CacheState, Step
from kvcompat.errors import CacheError
from kvcompat.reuse.codes import ID_BITS, PAD
from kvcompat.storage.tensors import check_rows


@contextmanager
def _running(context: ForwardContext, states: list[CacheState], step: Step | None) -> Iterator[None]:
    token, before = CURRENT.set(context), [(state.context, state.step) for state in states]
    try:
        for state in states:
            state.context, state.step = context, None if state.is_cross else step
        yield
    finally:
        for state, earlier in zip(states, before, strict=True):
            state.context, state.step = earlier
        CURRENT.reset(token)


@dataclass
class Runner:
    """Runs the model's own `forward`, which is `inner`, with the attention backend in place."""

    attached: AttachedModel
    inner: Callable[..., Output]
    prompt_length: int = 0
    replay: Replay | None = None
    """That of the `generate` whose pass this is, under `attach(model, fast=True)`."""
    lookahead: tuple[int, int] | None = None
    """The columns of the last pass in which some tokens attend to later ones."""
    saw_mask: bool = False
    """Whether the model's masks could be looked at in that pass, so that a `lookahead` of None means causal."""

    def run(self, inputs: Inputs, cache: object) -> Output:
        backend.register()
        if not isinstance(cache, Cache):
            return self._call([], self._context(inputs, cache, 0), None)
        state, policy, attachment = cache.kv_state, cache.kv_policy, self.attached.attachment
        if (tokens := new_tokens(inputs, attachment.signature.prefix)) is not None:
            self._check(cache, tokens, inputs.get("attention_mask"))
            if not (policy.sets_positions or state.is_scratch) and self.attached.stable_positions < torch.inf:
                self._follow_rescaling(inputs, cache, tokens)
        seen, rows = cache.get_seq_length(), state.rows
        context, state.touched_native = self._context(dict(inputs), cache, seen), False
        state.check_loaded_shape(self.attached.model.config, with_heads=True)
        if state.before_pass is not None:
            state.before_pass()
        step = policy.begin(state, context)
        try:
            if tokens is not None and state.natives():  # a model reads their states before it updates them
                state.fit_batch(tokens)
            call = partial(self._call, cache.kv_states())
            output = call(context, step) if self.replay is None else self.replay.run(context, cache, step, call)
            # On some releases `generate` also hands the cache to the encoder, which has no use for it.
            expected = attachment.is_root and inputs.get("use_cache") is not False and not cache.has_own_update
            unchanged = cache.get_seq_length() == seen and not (seen and inputs.get("cache_position") is not None)
            if expected and unchanged and models.counts_tokens(cache):
                raise CacheError(
                    f"{type(self.attached.model).__name__} did not write to the cache. If it takes only tuples on "
                    f"transformers {release.INSTALLED}, pass `cache.to_legacy_cache() or None`"
                )
            step.finish(state, context)
        except BaseException:
            for each in cache.kv_states()[: 1 if seen else None]:
                each.abort(seen, rows)
            raise
        finally:
            if cache.has_own_update:  # what it assigned is this pass's work, not a user's edit
                for store in state.stores():
                    store.take_edits()
        return output

    def _check(self, cache: Cache, tokens: Tensor, mask: object) -> None:
        state, config = cache.kv_state, self.attached.model.config
        if state.invalid_reason:
            raise CacheError(state.invalid_reason)
        if self.attached.watch.inspection.has_compiled_parts and (error := cache.kv_policy.compile_error):
            raise CacheError(f"{type(cache).__name__} cannot work in a compiled model: {error}")
        if tokens.shape[1] > 1 and recurrence.forgets(self.attached.model, state):
            raise CacheError(f"{recurrence.FORGETS}; feed them one at a time, or reset() the cache and feed all")
        if not state.layers and not cache.has_own_update and plan.has_special_layers(config):
            state.follow(plan.plan(config))
        if not (cache.has_own_update or cache.kv_policy.grows_by_layer):
            check_rows(state.rows, len(tokens))
        is_decoder = not self.attached.attachment.signature.prefix
        text = mask if is_decoder and isinstance(mask, Tensor) and mask.ndim == 2 else tokens
        cache.kv_policy.check_size(len(tokens), text.shape[1])

    def _context(self, inputs: Inputs, cache: object, seen: int) -> ForwardContext:
        attached, attachment = self.attached, self.attached.attachment
        wrapped = isinstance(cache, Cache) and (cache.has_own_update or "update" in vars(cache))
        is_private = not (attached.user_code or attached.watch.inspection.has_compiled_parts or wrapped)
        context = ForwardContext(
            attached.model, attachment.signature, inputs, cache, seen, attached.backend_error, is_private
        )
        context.prompt_length, context.fast = self.prompt_length, attachment.fast
        return context

    def _route(self, context: ForwardContext, states: list[CacheState]) -> None:
        """Decide whether attention goes through the backend. Where that gains nothing, it is the model's own."""
        attached, name = self.attached, self.attached.implementation
        # With `output_attentions` some releases leave SDPA for eager attention, which must stay their choice.
        gains = context.is_private and not (context.inputs.get("output_attentions") or attached.wants_attentions)
        if attention.is_flash(name):
            gains = gains and bool(states and (first := states[0].first_store()) and first.spans)
        if context.needs_backend or (gains and name != "eager" and not attached.backend_error):
            context.implementation = name
            counts_columns = bool(states) or upstream.ASKS_MASK_SIZES
            takes_lazy = name in ("sdpa", "flex_attention") and not attached.model.training
            context.has_lazy_masks = gains and takes_lazy and counts_columns and not context.signature.prefix

    def _call(self, states: list[CacheState], context: ForwardContext, step: Step | None) -> Output:
        assert context.signature.keyword is not None
        self._route(context, states)
        running = partial(_running, context, states, step)
        learning = context.model.training and torch.is_grad_enabled()
        with running(), training.checkpointing(context, running) if learning else nullcontext():
            output = self.inner(**context.inputs, **{context.signature.keyword: context.cache})
        ranges = [each for each in context.lookahead if each is not None]
        first, last = min((each[0] for each in ranges), default=0), max((each[1] for each in ranges), default=0)
        self.lookahead = (context.seen + first, context.seen + last) if ranges else None
        self.saw_mask = bool(context.lookahead)
        return output

    def _follow_rescaling(self, inputs: Inputs, cache: Cache, tokens: Tensor) -> None:
        """Past some length a rotary embedding rescales. Under longrope, all the earlier keys then change too."""
        state, seen, positions = cache.kv_state, cache.get_seq_length(), inputs.get("position_ids")
        length = seen + tokens.shape[1] if positions is None else int(positions.max()) + 1
        switch = self.attached.longrope_switch
        if (
            seen
            and (state.record.rescaled or length - tokens.shape[1] > switch) != (length > switch)
            and switch < torch.inf
        ):
            self._compute_again(inputs, cache, tokens)
        state.record.rescaled = length > self.attached.stable_positions or (
            state.record.rescaled and switch == torch.inf
        )

    def _compute_again(self, inputs: Inputs, cache: Cache, tokens: Tensor) -> None:
        """Replace the cached keys with those that the same tokens have in a text that includes `tokens`."""
        state, seen = cache.kv_state, cache.get_seq_length()
        record, codes = state.record, state.record.codes()[:, :seen].to(tokens.device)
        is_text = codes.shape[1] == seen and bool(((codes >= PAD) & (codes <= ID_BITS)).all()) and tokens.ndim == 2
        lossy = cache.kv_policy.acts_on_prompt or record.folded or cache.has_own_update
        if not is_text or record.pinned or lossy or self.attached.user_code:
            raise CacheError(
                f"this model changes the rotation of all its keys at {self.attached.longrope_switch:.0f} tokens, and "
                "those in the cache cannot be computed again; reset() it and feed the whole text"
            )
        ids = torch.cat([codes.expand(len(tokens), -1), tokens], 1)
        whole = {"input_ids": ids.clamp(min=0), "attention_mask": (ids != PAD).long(), "use_cache": True}
        whole["position_ids"] = ((ids != PAD).cumsum(1) - 1).clamp(min=0)
        whole |= {name: 1 for name in LAST_LOGITS if name in self.attached.attachment.signature.parameters}
        restore = cache.snapshot()
        try:
            state.reset()
            self.run(whole, cache)
            state.truncate(seen)
        except BaseException:
            restore()
            raise
        state.record = record
