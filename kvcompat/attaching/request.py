"""`Request`: one call of `generate` on an attached model.

transformers decides what to feed by the length of the cache, before it has made the positions and encoded the media.
So it is shown an empty cache until it has prepared the whole prompt; only then is the real one looked at and changed.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from kvcompat.adapters import models
from kvcompat.adapters.inputs import CACHE_NAMES, PER_TOKEN_OUTPUTS, media_in, new_tokens
from kvcompat.adapters.upstream import Inputs, Output, StockLayer
from kvcompat.attaching.attachment import AttachedModel
from kvcompat.attaching.forward import checked_fingerprint, note_pass, step_codes
from kvcompat.attaching.prefill import Prefill
from kvcompat.attaching.replay import Replay
from kvcompat.attaching.resume import FirstStep, with_offsets
from kvcompat.attaching.step import Runner
from kvcompat.caches.base import Cache
from kvcompat.errors import CacheError
from kvcompat.reuse import codes, fingerprint, user_code
from kvcompat.reuse.fingerprint import Fingerprint
from kvcompat.reuse.plan import Plan, Reuse
from kvcompat.reuse.record import Record
from kvcompat.storage.tail import Commit

REQUEST: "ContextVar[Request | None]" = ContextVar("request", default=None)


class Request:
    """`options` are the keyword arguments of `generate`, which this may change before `generate` gets them."""

    def __init__(self, attached: AttachedModel, options: Inputs, given: Inputs) -> None:
        """`given` are all its arguments, by name."""
        self.attached, self.options, self.given = attached, options, given
        self.cache: Cache | None = None
        """The cache whose steps it records: the caller's, or the one made in place of `generate`'s own."""
        self.is_preparing = False
        ids = given.get("input_ids") if given.get("inputs") is None else given["inputs"]
        self.tokens = new_tokens({**given, "input_ids": ids})
        self.prompt_length = 0
        self._steps, self._is_kept, self._is_plain = 0, True, False
        self._hidden: list[StockLayer] | None = None
        self._restore: Commit | None = None
        self._prefill: Prefill | None = None
        self._first: FirstStep | None = None
        self._position_offsets: Tensor | None = None
        self._chunk_size: int | None = None
        self._replay = Replay(attached) if attached.attachment.fast else None
        inspection, own = attached.watch.inspection, vars(attached.model).get("forward")
        reaches_us = own is None or user_code.wraps(own, type(attached.model).forward)
        self._may_split = reaches_us and not inspection.has_compiled_parts
        self._may_split &= not any(
            self.setting(name) or getattr(attached.model.config, name, False) for name in PER_TOKEN_OUTPUTS
        )

    def setting(self, name: str) -> object:
        return models.generation_setting(self.attached.model, self.given, name)

    @property
    def has_begun(self) -> bool:
        return self._hidden is None

    @property
    def _has_drafts(self) -> bool:
        names = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
        return self.given.get("assistant_model") is not None or any(map(self.setting, names))

    # Before and after `generate`.

    @contextmanager
    def serving(self, cache: Cache | None) -> Iterator[None]:
        """`cache` is the caller's. A request that is refused, or fails before its first token, leaves it as it was."""
        if cache is None:
            try:
                yield
            finally:
                self._close()
            return
        with cache.kv_state.lock:
            try:
                self._open(cache)
                yield
            except BaseException as error:
                self.show_contents()
                started = self._steps > 1 if self.cache is cache else cache.get_seq_length() > 0
                if self._restore and (isinstance(error, CacheError) or not started or cache.kv_state.invalid_reason):
                    self._restore()
                raise
            finally:
                self._close()

    def _open(self, cache: Cache) -> None:
        name, attached = type(cache).__name__, self.attached
        if self.given.get("use_cache") is False:
            raise CacheError("a cache was passed with use_cache=False; leave out one of the two")
        if self.setting("use_cache") is False:  # as in checkpoints that were saved during training
            self.options["use_cache"] = True
        takes_drafts = cache.kv_policy.takes_drafts and all(each.takes_drafts for each in cache.kv_state.natives())
        if self._has_drafts and not takes_drafts:
            raise CacheError(
                f"this {name} cannot take drafted tokens back; use another cache, or decode without drafts"
            )
        if attached.watch.inspection.has_compiled_parts and (error := cache.kv_policy.compile_error):
            raise CacheError(f"{name} cannot work in a compiled model: {error}")
        cache.kv_state.check_loaded_shape(attached.model.config, with_heads=True)
        mask, tokens = self.given.get("attention_mask"), self.tokens
        if attached.attachment.signature.prefix or getattr(attached.model.config, "is_encoder_decoder", False):
            self._restore = cache.snapshot()
            cache.reset()
            return
        continues = tokens is not None and mask is not None and mask.shape[-1] > tokens.shape[1]
        if continues or self.given.get("cache_position") is not None or cache.has_own_update:
            self._continue(cache, is_whole_prompt=not continues and self.given.get("cache_position") is None)
        else:
            self.take(cache)

    def take(self, cache: Cache, is_kept: bool = True) -> None:
        """Serve the request from this cache. Unless it `is_kept` by the caller, it will never be reused."""
        self.cache, self._is_kept, state = cache, is_kept, cache.kv_state
        self._hidden, state.layers = state.layers, state.blank_layers()
        self._counted, state.counted, state.past_recording = state.counted, None, None

    def chunk_by_ourselves(self) -> None:
        """`generate` would feed its chunks whatever the cache holds."""
        size = self.setting("prefill_chunk_size")
        if (
            isinstance(size, int)
            and size > 0
            and self._may_split
            and not (self.attached.user_code or media_in(self.given))
        ):
            self._chunk_size, self.options["prefill_chunk_size"] = size, None

    def _continue(self, cache: Cache, is_whole_prompt: bool) -> None:
        """Let `generate` go on from all that the cache holds, as it does in a model that is not attached."""
        state, tokens = cache.kv_state, self.tokens
        record = state.synced_record(cache.get_seq_length())
        model = checked_fingerprint(self.attached, cache, record)
        if cache.has_own_update:  # its contents cannot be put back, but its record can while they are as they were
            kept = copy.copy(record)
            self._restore = lambda: setattr(state, "record", kept) if cache.get_seq_length() == kept.length else None
        else:
            self._restore = cache.snapshot(record.length)
        if is_whole_prompt and record.length and tokens is not None:
            if not models.resumes(self._has_drafts, bool(self.setting("prefill_chunk_size"))):
                raise CacheError(
                    "with drafts or in chunks, this release feeds the whole prompt whatever the cache holds, and a "
                    f"{type(cache).__name__} cannot be cut for that; reset() it first"
                )
            inputs = {
                "inputs_embeds" if tokens.ndim == 3 else "input_ids": tokens,
                "attention_mask": self.given.get("attention_mask"),
            }
            first = FirstStep(self.attached, cache, inputs, self.given, tokens.shape[1], 1, False, None, None)
            record = first.whole_record(record, model)
        record.note_model(model)
        state.record, self.cache, self._steps = record, cache, 0
        total = self.given["attention_mask"].shape[-1] if self.given.get("attention_mask") is not None else 0
        self.prompt_length = max(total, 0 if tokens is None else tokens.shape[1])
        state.last_reuse = Reuse(record.length, self.prompt_length - record.length, "the cache held no more")

    def show_contents(self) -> None:
        if self._hidden is not None and self.cache is not None:
            state = self.cache.kv_state
            if state.rows:  # a `generate` of the user's own has called the model past our wrappers
                state.record, state.unrecorded = Record(), codes.UNKNOWN
            else:
                state.layers, state.counted = self._hidden, self._counted
            self._hidden = None

    def _close(self) -> None:
        self.show_contents()
        if self.cache is not None:
            state, seen = self.cache.kv_state, self.cache.get_seq_length()
            state.unrecorded = codes.UNKNOWN if state.record.length < seen else codes.GIVEN
            state.synced_record(seen, look_for_writes=False)
        self._restore = self._first = self._replay = None

    # Each step.

    def prepared(self, inputs: Inputs, arguments: Inputs) -> Inputs:
        """Record the step that `generate` has made `inputs` for, out of `arguments`, and return the inputs to use."""
        cache, tokens = self.cache, new_tokens(inputs)
        # Phi-3 drops its cache at the longrope switch, and on some releases still feeds only the last token.
        is_dropped = all(inputs.get(name) is None for name in CACHE_NAMES) and self.attached.longrope_switch < math.inf
        if is_dropped and self.has_begun and tokens is not None and tokens.shape[1] == 1:
            inputs = {**inputs, **{name: cache for name in CACHE_NAMES if arguments.get(name) is cache}}
        if cache is None or tokens is None or all(inputs.get(name) is not cache for name in CACHE_NAMES):
            return inputs
        mask = inputs.get("attention_mask")
        if getattr(mask, "ndim", 4) != 2 and models.prebuilds_masks(cache):
            mask = arguments.get("attention_mask")
            # A recurrent model gives its decoding steps no mask at all.
            if not cache.kv_state.next_step_is_compiled and inputs.get("attention_mask") is not None:
                inputs = {**inputs, "attention_mask": mask}
        self._steps += 1
        if self._hidden is not None:
            return self._begin(inputs, tokens)
        state = cache.kv_state
        if self._steps == 2 and cache.kv_policy.lossless and not state.natives():
            self._restore = None  # from here on every step can be taken back, and none can overflow
        record, seen = state.record, cache.get_seq_length()
        if record.length != seen or record.rows not in (1, len(tokens)):  # its tokens are not the model's
            state.record = record = Record(fingerprint=record.fingerprint)
            record.mark(codes.UNKNOWN, seen)
        cache.kv_policy.check_size(len(tokens), seen + tokens.shape[1])
        if self._position_offsets is not None and arguments.get("position_ids") is not None:
            inputs = with_offsets(inputs, self._position_offsets)
        if self._is_plain and tokens.ndim == 2 and seen >= self.prompt_length:
            new = tokens.clone()
        else:
            positions = inputs.get("position_ids")
            own = inputs if getattr(positions, "ndim", 2) == 2 else {**inputs, "position_ids": None}
            new = step_codes(self.attached, record, own, mask)
        record.add(new, cache.kv_policy.record_limit)
        return inputs

    def _begin(self, inputs: Inputs, tokens: Tensor) -> Inputs:
        assert self.cache is not None
        cache, attached, given = self.cache, self.attached, self.tokens
        state, recording, (rows, count) = cache.kv_state, cache.kv_state.past_recording, tokens.shape[:2]
        self.show_contents()
        has_more = given is not None and (self._has_drafts or count < given.shape[1])
        self.prompt_length = given.shape[1] if given is not None and has_more else count
        cache.kv_policy.check_size(rows, max(count, self.prompt_length))
        if state.invalid_reason and not (state.record.pinned or state.record.media_stop):
            state.reset()
        record = state.synced_record(state.seen)
        model = (
            fingerprint.take(attached.model, attached.watch.inspection, record.fingerprint) if self._is_kept else None
        )
        wants_all = self._has_drafts and not self._may_split and any(map(self.setting, PER_TOKEN_OUTPUTS))
        expansion = rows // len(given) if given is not None and rows % len(given) == 0 else 1
        why_no_reuse = "assisted decoding wants the outputs of every token" if wants_all else None
        length = min(self.prompt_length, count)
        first = FirstStep(
            attached, cache, inputs, self.given, length, expansion, self._may_split, self._chunk_size, why_no_reuse
        )
        reuse, is_unpadded = self.plan(first, record, model)
        self._restore = cache.snapshot(reuse.length)
        inputs, self._prefill = first.apply(reuse, is_unpadded, model)
        if recording is not None:
            cache.activate_past_recording(**recording)
        last = first.prompt.codes[:, -1]
        self._first, self._position_offsets = first, first.position_offsets
        self._is_plain = bool(((last >= 0) & (last <= codes.ID_BITS)).all())
        if first.prompt.has_media:  # until a pass that is not compiled has shown more
            state.record.media_stop = codes.last_column(codes.is_media(first.prompt.codes))
        return inputs

    def plan(self, first: FirstStep, record: Record, model: Fingerprint | None) -> tuple[Plan, bool]:
        """See `FirstStep.plan`. This is the last moment at which an empty cache can be given contents."""
        return first.plan(record, model)

    def forward(self, runner: Runner, inputs: Inputs) -> Output:
        """A forward pass with this request's cache."""
        assert self.cache is not None
        if self._hidden is not None:
            inputs = self.prepared({**inputs, CACHE_NAMES[0]: self.cache}, inputs)
            inputs = {name: each for name, each in inputs.items() if name not in CACHE_NAMES}
        runner.prompt_length, runner.replay = self.prompt_length, self._replay
        if self._prefill is None or self._first is None:
            return runner.run(inputs, self.cache)
        prefill, first, self._prefill, self._first = self._prefill, self._first, None, None
        start = self.cache.get_seq_length()
        output = prefill.run(runner, inputs, self.cache)
        media = first.prompt.codes[:, start:] if first.prompt.has_media else None
        note_pass(runner, self.cache.kv_state.record, start, media, len(first.tokens))
        return output
