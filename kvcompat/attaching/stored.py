"""`StoredRequest`: a `generate` that starts from a `PrefixStore`, and leaves its own tokens there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from kvcompat.adapters import plan
from kvcompat.adapters.inputs import PER_TOKEN_OUTPUTS, columns_of, rows_of
from kvcompat.adapters.upstream import Inputs, Output
from kvcompat.attaching import recurrence
from kvcompat.attaching.attachment import AttachedModel
from kvcompat.attaching.prefill import pass_cost
from kvcompat.attaching.request import REQUEST, Request
from kvcompat.attaching.resume import FirstStep
from kvcompat.attaching.step import Runner
from kvcompat.caches import stacking
from kvcompat.caches.base import Cache
from kvcompat.caches.state import CacheState
from kvcompat.caches.store import pieces
from kvcompat.caches.store.index import Index, Scope
from kvcompat.caches.store.tree import CODE_BYTES, Hit, Needs, outside
from kvcompat.errors import CacheError
from kvcompat.reuse import codes, fingerprint
from kvcompat.reuse.fingerprint import Fingerprint
from kvcompat.reuse.plan import Plan
from kvcompat.reuse.record import Record
from kvcompat.reuse.watch import Watch
from kvcompat.torch_private import version


def pop_namespace(options: Inputs) -> str | None:
    """A `generate` that another one calls is in that one's namespace."""
    outer = REQUEST.get()
    namespace = options.pop("namespace", outer.namespace if isinstance(outer, StoredRequest) else None)
    if namespace is not None and not isinstance(namespace, str):
        raise CacheError(f"namespace must be a string, such as str(user_id), not {type(namespace).__name__}")
    return None if namespace is None else str.__str__(namespace)


def _text(row: Tensor) -> bytes:
    return row.cpu().numpy().tobytes()


def _left_padding(found: Tensor) -> list[int]:
    return codes.left_padding(found).tolist()


class StoredRequest(Request):
    """A request that is given a cache has nothing to do with the store."""

    def __init__(
        self, attached: AttachedModel, options: Inputs, given: Inputs, index: Index, namespace: str | None
    ) -> None:
        super().__init__(attached, options, given)
        self.index, self.namespace = index, namespace
        self._uses_store, self._writes = False, self._count_writes()
        self._scope: Scope | None = None
        """None if the request neither reads nor writes the store."""
        self._may_unpad = False
        """Whether a left-padded row has the keys that it would have alone."""
        self._branch = 0
        """A column of the prompt at which to leave a checkpoint, which takes a pass that ends there."""

    @contextmanager
    def serving(self, cache: Cache | None) -> Iterator[None]:
        self._uses_store = cache is None
        try:
            with super().serving(cache):
                yield
            self.release()
            self._leave()
        finally:
            self.release()

    def release(self) -> None:
        with self.index.lock:
            self.index.release(self)

    def take(self, cache: Cache, is_kept: bool = True) -> None:
        super().take(cache, is_kept or not (self.index.is_closed or self.attached.user_code))

    # Reading.

    def plan(self, first: FirstStep, record: Record, model: Fingerprint | None) -> tuple[Plan, bool]:
        if not self._uses_store:
            return super().plan(first, record, model)
        state, prompts = first.cache.kv_state, first.distinct.codes[:, : first.prompt_length]
        reason = self._store_why_no_reuse(first, record)
        if reason is None and model is not None:
            positions, config = first.inputs.get("position_ids"), self.attached.model.config
            self._may_unpad = getattr(positions, "ndim", 0) == 2 and not plan.has_chunked_attention(config)
            self._may_unpad &= not state.natives()
            with self.index.lock:
                self._scope = self.index.scope(self.namespace, model)
            if any(self.setting(name) or getattr(config, name, False) for name in PER_TOKEN_OUTPUTS):
                reason = "the request wants outputs for every token"
            else:
                state.record = record = self._restore_prefix(first, self._scope, prompts.cpu(), model)
        reuse, is_unpadded = super().plan(first, record, model)
        if reuse.length == record.length < first.prompt.limit:
            reuse = reuse._replace(reason=reason or "the store held no more")
        real = prompts != codes.PAD
        reused = reuse.length * len(real) if is_unpadded else int(real[:, : reuse.length].sum())
        with self.index.lock:
            self.index.requests += 1
            self.index.reused += reused
            self.index.computed += int(real.sum()) - reused
        return reuse, is_unpadded

    def _store_why_no_reuse(self, first: FirstStep, record: Record) -> str | None:
        """Why the request can neither read nor write the store."""
        policy = first.cache.kv_policy
        if self.index.is_closed:
            return "the store is closed"
        if not policy.new_layer(None).store.lossless:
            return f"the store holds exact keys and values, and a {type(first.cache).__name__} does not"
        if self._has_drafts and first.cache.kv_state.natives():
            return "the states of linear-attention layers are not stored in assisted decoding"
        return first._why_no_reuse(record)

    def _restore_prefix(self, first: FirstStep, scope: Scope, prompts: Tensor, model: Fingerprint) -> Record:
        """Fill the empty cache with one row that all prompts start with, or with a row for each. Returns its record."""
        state, device, record = first.cache.kv_state, first.tokens.device, Record()
        with self.index.lock:
            found = None
            while found is None:
                hits, held = self._choose(first, scope, prompts)
                found = self.index.read(self, scope, hits, device)
            if state.natives() and first.may_split and len(prompts) == 1 and not first.media:
                own = scope._replace(origins=scope.origins[:1])  # which has nothing if the model cannot go on
                self._branch = self.index.match(own, _text(prompts[0, :-1])).stop
                self._branch *= self._branch - held.shape[1] >= pass_cost(device)
        if not any(hit.length for hit in hits):
            return record
        devices = dict.fromkeys(range(len(state.layers)), device) | scope.origins[0].devices
        if len(hits) == 1 and hits[0].length == held.shape[1]:
            in_place = first.cache.kv_policy.shares_padded_rows(state) or bool(state.natives())
            in_place &= not self.attached.watch.inspection.has_compiled_parts
            pieces.fill(state, found[0], hits[0].length, devices, in_place)
        else:
            _fill_rows(state, hits, found, held.shape[1])
        record.add(held.to(device))
        record.fingerprint, record.media_stop = model, codes.last_column(codes.is_media(held))
        for hit in hits:
            shift, blocks = held.shape[1] - hit.length, (each for node in hit.nodes for each in node.blocks)
            record.blocks += tuple((start + shift, stop + shift) for start, stop in blocks if start < hit.length)
        return record

    def _choose(self, first: FirstStep, scope: Scope, prompts: Tensor) -> tuple[list[Hit], Tensor]:
        """The hit for each row of the cache, and the (rows, columns) codes that it will then hold."""
        state, pads = first.cache.kv_state, _left_padding(prompts)
        needs, common = pieces.needs_of(state), codes.common_start(prompts)
        slides = plan.has_local_attention(self.attached.model.config)
        can_share = not any(pads) or (
            first.is_plain_text and first.cache.kv_policy.shares_padded_rows(state) and not slides
        )
        shared = self.index.find(scope, _text(common), needs) if can_share else Hit([], 0)
        apart = (len(prompts) > 1 or any(pads)) and not needs.has_states and (self._may_unpad or not any(pads))
        if apart:
            hits, length = self._row_hits(scope, prompts, pads, needs)
            # A copy for each row has to be paid for with the tokens that it spares.
            if (length - shared.length) * len(prompts) > (pass_cost(first.tokens.device) if shared.length else 0):
                return hits, prompts[:, :length]
        return [shared], common[None, : shared.length]

    def _row_hits(self, scope: Scope, prompts: Tensor, pads: list[int], needs: Needs) -> tuple[list[Hit], int]:
        """The last column from which every row can go on, and each row's hit up to there."""
        texts, length = [_text(row[pad:]) for row, pad in zip(prompts, pads, strict=True)], prompts.shape[1] - 1
        while True:
            starts = (text[: max(length - pad, 0) * CODE_BYTES] for text, pad in zip(texts, pads, strict=True))
            hits = [self.index.find(scope, start, needs) for start in starts]
            reached = min(pad + hit.length for pad, hit in zip(pads, hits, strict=True))
            if reached >= length:
                return hits, length
            length = reached

    # Writing.

    def prepared(self, inputs: Inputs, arguments: Inputs) -> Inputs:
        """The end of the prompt is kept too where a later one could not be cut back to it."""
        if self._steps == 1 and self.cache is not None and pieces.needs_of(self.cache.kv_state) != Needs(None, False):
            self._leave()
        return super().prepared(inputs, arguments)

    def forward(self, runner: Runner, inputs: Inputs) -> Output:
        branch, self._branch = self._branch, 0
        if branch and self.cache is not None and self._prefill is not None and not self._prefill.chunk_size:
            state, count = self.cache.kv_state, branch - self.cache.get_seq_length()
            record, rest = state.record, columns_of(inputs, count, self.prompt_length - state.seen)
            runner.run(rows_of(columns_of(inputs, 0, count), slice(1)), self.cache)
            state.record, inputs = record, rest
            self._leave_rows(record.truncated(branch))
        return super().forward(runner, inputs)

    def _leave(self) -> None:
        """Give the store all that the cache holds, unless the model or the cache was changed on the way."""
        if self._scope is not None and self.cache is not None and not self.cache.kv_state.invalid_reason:
            record = self.cache.kv_state.synced_record(self.cache.get_seq_length())
            can_go_on = not recurrence.forgets(self.attached.model, self.cache.kv_state)
            if can_go_on and self._model_is_unchanged(self._scope):
                self._leave_rows(record)

    def _count_writes(self) -> int:
        return sum(map(version, self.attached.model.parameters()))

    def _model_is_unchanged(self, scope: Scope) -> bool:
        """Another watch may mean no more than that transformers has added hooks of its own."""
        model = self.attached.model
        if (watch := Watch.of(model, inspect=False)) is self.attached.watch:
            return True
        now = fingerprint.take(model, watch.inspection)
        return self._count_writes() == self._writes and now == scope.origins[0].fingerprint

    def _leave_rows(self, record: Record) -> None:
        assert self._scope is not None and self.cache is not None
        state = self.cache.kv_state
        uneven = any(store.seen != record.length for store in state.stores() if store.rows)
        if record.pinned or record.rescaled or record.folded or uneven or not state.rows:
            return
        found = record.codes().cpu().expand(max(state.rows, record.rows), -1)[: state.rows]
        unusable = (found == codes.PAD) | (found == codes.UNKNOWN) | (found == codes.GIVEN)
        for row, pad in enumerate(_left_padding(found)):
            stop = min(pad + codes.first_column(unusable[row : row + 1, pad:]), record.unverified_from)
            # The blocks are those of the whole batch, so they do not say which columns of a padded row are in one.
            stop = min([stop, *(start for start, _ in record.blocks)]) if pad else outside(stop, record.blocks)
            if stop > pad and (self._may_unpad or not pad):
                with self.index.lock, suppress(torch.OutOfMemoryError):
                    text, blocks = _text(found[row, pad:stop]), () if pad else record.blocks
                    self.index.add(self._scope, text, blocks, pieces.CacheRow(state, row, pad))


def _fill_rows(state: CacheState, hits: list[Hit], found: list[list[pieces.Piece]], length: int) -> None:
    """A row that has only padding in these columns gets the keys of another, which its mask hides."""
    parts = {}
    for row, hit in enumerate(hits):
        if hit.length:
            parts[row] = part = Cache().kv_state
            part.follow(list(state.planned))
            pieces.fill(part, found[row], hit.length, {}, in_place=True)
    rows = [parts.get(row) or next(iter(parts.values())) for row in range(len(hits))]
    for index, stores in enumerate(zip(*(part.stores() for part in rows), strict=True)):
        state.extend_to(index)
        stacking.fill_layer(state.layers[index].store, list(stores), length)
