"""Fit a cache to the prompt of a `generate`: keep what can be proved the same, and plan how to compute the rest."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvcompat.adapters import inputs as arguments
from kvcompat.adapters import masks, models, plan
from kvcompat.adapters.native import tensors_in
from kvcompat.adapters.upstream import Inputs
from kvcompat.attaching import recurrence
from kvcompat.attaching.attachment import AttachedModel
from kvcompat.attaching.forward import set_offsets
from kvcompat.attaching.prefill import Prefill
from kvcompat.caches.base import Cache
from kvcompat.errors import CacheError
from kvcompat.reuse import codes
from kvcompat.reuse.fingerprint import Fingerprint, active_dropout
from kvcompat.reuse.plan import Plan, Prompt, Reuse
from kvcompat.reuse.plan import plan as plan_reuse
from kvcompat.reuse.record import Record
from kvcompat.storage.tensors import Rows, for_rows

MASK_CHUNK = 512
"""A model that builds its masks in full gets this many tokens at a time after a cached prefix."""


@dataclass
class FirstStep:
    """The first step of a `generate` that has seen an empty cache, and so has prepared the whole prompt."""

    attached: AttachedModel
    cache: Cache
    inputs: Inputs
    options: Inputs
    """The keyword arguments of `generate`."""
    prompt_length: int
    """Drafts may follow the prompt in `inputs`."""
    expansion: int
    """How often `generate` has repeated each prompt, for beams or samples."""
    may_split: bool
    """Whether the pass may be replaced with others that give the same last logits."""
    chunk_size: int | None
    why_no_reuse: str | None
    """Why the options rule out reuse."""
    position_offsets: Tensor | None = None
    """Set if the prompt's images are left out: what must be added to the positions that `generate` has made."""

    @cached_property
    def tokens(self) -> Tensor:
        tokens = arguments.new_tokens(self.inputs)
        assert tokens is not None
        return tokens

    @cached_property
    def media(self) -> Inputs:
        """As the caller gave them, before `generate` has encoded or repeated them."""
        return arguments.media_in(self.options) or arguments.media_in(self.inputs)

    @cached_property
    def prompt(self) -> Prompt:
        tokens, mask, positions = self.tokens, self.inputs.get("attention_mask"), self.inputs.get("position_ids")
        placeholders = self.attached.placeholders
        if positions is not None and positions.ndim == 3 and self.options.get("position_ids") is None:
            positions = None  # they follow from the ids and the media
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != tokens.shape[:2]):
            found = torch.full(tokens.shape[:2], codes.UNKNOWN, device=tokens.device)
            return Prompt(found, 0, found == 0, False)
        found = codes.encode(self.inputs, 0, mask, positions, self.media, placeholders, self.expansion)
        marked = codes.is_placeholder(tokens, placeholders) if tokens.ndim == 2 else torch.zeros_like(found).bool()
        embedded, table = None, models.token_embeddings(self.attached.model)
        if tokens.ndim == 2 and table is not None and codes.is_embedding(self.cache.kv_state.record.codes()).any():
            inputs = {**self.inputs, "inputs_embeds": table.forward(tokens.masked_fill(marked, 0))}
            embedded = codes.encode(inputs, 0, mask, positions, self.media, placeholders).masked_fill(marked, codes.PAD)
        return Prompt(found, self.prompt_length - 1, marked, codes.has_contents(self.media, placeholders), embedded)

    @cached_property
    def copies(self) -> int:
        """How many consecutive rows are the same, and may start from one row of the cache."""
        found, copies, state = self.prompt.codes, self.expansion, self.cache.kv_state
        alike = copies > 1 and torch.equal(found[::copies].repeat_interleave(copies, 0), found)
        filled_for_each = state.rows == len(found) and bool((state.record.codes() == codes.GIVEN).any())
        return copies if alike and not filled_for_each and not (found == codes.UNKNOWN).any() else 1

    @cached_property
    def distinct(self) -> Prompt:
        step = self.copies
        return Prompt(*(each[::step] if isinstance(each, Tensor) else each for each in self.prompt))  # type: ignore[arg-type]

    @cached_property
    def user_code(self) -> str | None:
        """Why every row and token must be computed as it comes."""
        if found := self.attached.user_code or (
            "the replaced update of the cache" if "update" in vars(self.cache) else None
        ):
            return f"{found} may depend on anything; pass trust_hooks=True to attach() if it does not"
        noisy = active_dropout(self.attached.model)
        return noisy and f"{noisy} is in training mode and has dropout; call model.eval()"

    @cached_property
    def is_plain_text(self) -> bool:
        """Whether the rows can be computed apart, or after a start that they share."""
        found, positions = self.distinct.codes, self.inputs.get("position_ids")
        usual = self.tokens.ndim == 2 and not self.media and getattr(positions, "ndim", 0) == 2
        fits = len(found) > 1 and found.shape[1] == self.prompt_length <= self.attached.stable_positions
        free = self.may_split and not self.user_code and not plan.cuts_its_masks(self.attached.model.config)
        typed = any(self.inputs.get(name) is not None for name in arguments.TOKEN_TYPES)
        return usual and fits and free and not typed and bool(((found >= codes.PAD) & (found <= codes.ID_BITS)).all())

    def _why_no_reuse(self, record: Record) -> str | None:
        attached = self.attached
        if record.rescaled or self.prompt_length > attached.stable_positions:
            return f"this model rescales its positions past {attached.stable_positions:.0f} tokens"
        if plan.cuts_its_masks(attached.model.config):
            return "on this release this model builds a wrong mask for a prompt that follows cached tokens"
        if self.tokens.shape[1] - record.length > 1 and recurrence.forgets(attached.model, self.cache.kv_state):
            return recurrence.FORGETS
        if any(each.ndim > 1 and each.shape[1] == self.tokens.shape[1] for each in tensors_in(self.media)):
            return "the media have a part for each token"
        has_positions = self.inputs.get("position_ids") is not None
        if attached.watch.offset_keepers and not has_positions and (self.prompt.has_media or record.offsets is None):
            return "on this release this model works out the positions of images only for a whole prompt"
        return self.why_no_reuse or self.user_code

    def _rollback_error(self, length: int) -> str | None:
        state = self.cache.kv_state
        if len({store.seen for store in state.stores() if store.rows}) > 1 and length < state.seen:
            return "its layers have different lengths"
        lost = state.record.media_stop and state.record.offsets is None and not self.prompt.has_media
        if lost and self.attached.watch.offset_keepers:
            return "the positions of its images are not known"
        return state.rollback_error(length, self.cache.kv_policy.may_cut_evicted(state, length, self.prompt_length))

    def plan(self, record: Record, fingerprint: Fingerprint | None) -> tuple[Plan, bool]:
        """What to reuse, and whether that is one unpadded row for rows that are all `is_plain_text`."""
        prompt, why_no_reuse, state = self.distinct, self._why_no_reuse(record), self.cache.kv_state
        if fingerprint is None or not record.length:
            return Plan(0, [], why_no_reuse or "the cache was empty"), self.is_plain_text
        best, is_unpadded = (
            plan_reuse(record, state.rows, prompt, fingerprint, why_no_reuse, self._rollback_error),
            False,
        )
        pads = codes.left_padding(prompt.codes).tolist()
        padding = max(pads)
        if len(prompt.codes) > 1 and len(common := codes.common_start(prompt.codes)):
            marked = codes.is_placeholder(common & codes.ID_BITS, self.attached.placeholders)
            embedded = prompt.as_embeddings
            embedded = embedded if embedded is None else embedded[:1, pads[0] : pads[0] + len(common)]
            start = Prompt(common[None], len(common), marked[None], prompt.has_media, embedded)
            shared = plan_reuse(record, state.rows, start, fingerprint, why_no_reuse, self._rollback_error)
            slides = padding and plan.has_local_attention(self.attached.model.config)
            can_share = self.is_plain_text and self.cache.kv_policy.shares_padded_rows(state) and not slides
            if (
                can_share
                and shared.length >= max(shared.required, best.length - padding, 1)
                and not (best.claimed > shared.claimed)
            ):
                best, is_unpadded = shared, True
            elif padding and shared.required > best.length and not best.required and shared.required <= len(common):
                best = shared._replace(length=0, reason="these left-padded rows cannot share them; pad after them")
        if best.length < best.required:
            raise CacheError(
                f"the prompt stands for the cache's first {best.required} tokens, which cannot be computed again (a "
                f"soft prompt, edited tensors, or media that are not passed), but {best.reason}. Pass all the media, "
                "call cache.trust() if only the model has changed, or reset() the cache"
            )
        return best, is_unpadded or (not best.length and self.is_plain_text)

    def whole_record(self, record: Record, fingerprint: Fingerprint) -> Record:
        """For a cache that cannot be cut: its record, if the prompt goes on from all of it."""
        reuse = plan_reuse(record, record.rows, self.prompt, fingerprint, None, lambda length: None)
        in_order = record.rows == 1 or reuse.rows == [
            each * record.rows // len(reuse.rows) for each in range(len(reuse.rows))
        ]
        if reuse.length < record.length or not in_order:
            raise CacheError(
                f"a {type(self.cache).__name__} has an update of its own, so it can only be continued whole, but "
                f"{reuse.reason if in_order else 'the prompts are in another order'}; reset() it or use a new one"
            )
        if reuse.claimed:
            record.chunks = (self.prompt.codes[:, : record.length],)
        return record

    def apply(self, reuse: Plan, is_unpadded: bool, fingerprint: Fingerprint | None) -> tuple[Inputs, Prefill]:
        """Cut the cache and record the prompt. Returns the inputs for the first pass, and how to run it."""
        state, length, total = self.cache.kv_state, reuse.length, self.tokens.shape[1]
        self._cut(reuse)
        state.last_reuse = Reuse(length, self.prompt_length - length, reuse.reason)
        self._record(reuse, is_unpadded, fingerprint)
        inputs = self.inputs
        if length and not is_unpadded:
            inputs = self._after(length)
        splits = self.may_split and not self.user_code and not arguments.media_in(inputs)
        copies = self.copies if splits else 1
        if state.rows > 1 and copies < self.copies:
            record, state.record = state.record, Record()
            state.select(Rows.repeated(state.rows, self.copies))
            state.record = record
        builds_masks = self.attached.backend_error or self.attached.implementation == "eager"
        builds_masks = builds_masks or (
            masks.builders() is None and plan.has_local_attention(self.attached.model.config)
        )
        own_size = self.cache.kv_policy.chunk_size if self._is_same_in_chunks() else None
        chunk_size = self.chunk_size or own_size or (MASK_CHUNK if length and builds_masks else None)
        text = self.distinct.codes if is_unpadded else None
        return inputs, Prefill(copies, text, chunk_size if splits else None, total - self.prompt_length, bool(own_size))

    def _is_same_in_chunks(self) -> bool:
        """Token types may make a part bidirectional, and recurrent layers may ignore padding after the first pass."""
        typed = any(self.inputs.get(name) is not None for name in arguments.TOKEN_TYPES)
        return not (typed or self.cache.kv_state.natives()) and self.prompt_length <= self.attached.stable_positions

    def _cut(self, reuse: Plan) -> None:
        state = self.cache.kv_state
        if not reuse.length:
            state.reset()
            return
        picks = reuse.rows[:1] if len(set(reuse.rows)) == 1 else reuse.rows
        selects = picks != list(range(state.rows))
        if selects and len(picks) < state.rows:  # whichever comes first should leave the other less to copy
            state.select(Rows.of(picks))
            selects = False
        if reuse.length < state.seen:
            state.truncate(reuse.length, into_evicted=True)
        if selects:
            state.select(Rows.of(picks))

    def _record(self, reuse: Plan, is_unpadded: bool, fingerprint: Fingerprint | None) -> None:
        record, whole = copy.copy(self.cache.kv_state.record), self.prompt.codes.clone()
        record.note_model(fingerprint)
        if reuse.claimed:
            record.pinned, record.has_soft_prompt = max(record.pinned, reuse.claimed), False
            record.blocks += ((0, reuse.claimed),)
        # The reused columns keep their codes, which may stand for media that the prompt leaves out.
        start, held = max(reuse.claimed, record.folded), for_rows(record.codes().to(whole.device), len(whole))
        pads = codes.left_padding(whole).tolist() if is_unpadded else [0] * len(whole)
        for row, pad in enumerate(pads if reuse.length else ()):
            own, kept = whole[row, pad + start : pad + reuse.length], held[row, start - record.folded :]
            own.copy_(torch.where(codes.is_embedding(kept), own, kept))  # ids have proved to be those embeddings
        record.chunks, record.length = (), record.folded
        record.folded_hash, record.offsets = (
            each if each is None else for_rows(each, len(whole)) for each in (record.folded_hash, record.offsets)
        )
        record.add(whole[:, record.folded :], self.cache.kv_policy.record_limit)
        record.watch, self.cache.kv_state.record = self.attached.watch, record

    def _after(self, length: int) -> Inputs:
        """The inputs for the columns from `length` on."""
        attached, record, prompt = self.attached, self.cache.kv_state.record, self.prompt
        keepers = attached.watch.offset_keepers
        whole_types = bool(attached.placeholders) and not keepers
        inputs = arguments.columns_of(self.inputs, length, self.tokens.shape[1], whole_types)
        if not prompt.placeholders[:, length:].any():
            inputs = {name: each for name, each in inputs.items() if name not in arguments.media_in(inputs)}
        if keepers and record.offsets is not None and not prompt.has_media:
            offsets, made = record.offsets.to(self.tokens.device), keepers[0].rope_deltas
            self.position_offsets = offsets - (for_rows(made, len(offsets)) if isinstance(made, Tensor) else 0)
            set_offsets(attached, offsets, offsets.device)
            inputs = with_offsets(inputs, self.position_offsets)
        return inputs


def with_offsets(inputs: Inputs, offsets: Tensor) -> Inputs:
    """The last three axes of Qwen2-VL's positions are those that images shift."""
    if (positions := inputs.get("position_ids")) is None or positions.ndim != 3:
        return inputs
    positions = positions.expand(-1, len(offsets), -1)
    return {**inputs, "position_ids": torch.cat([positions[:-3], positions[-3:] + offsets])}
