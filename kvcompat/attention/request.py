"""One call of `generate` on an attached model: keep what the cache shares with the prompt, and drop the rest."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcompat.adapters import models, plan
from kvcompat.attention.history import GIVEN, PAD, Identity, codes_of
from kvcompat.attention.step import Managed
from kvcompat.storage.base import Rows

if TYPE_CHECKING:
    from kvcompat.attention.entry import Entry

TOKEN_INPUTS = frozenset({"input_ids", "inputs", "attention_mask"})
# These do not enter the keys. The others are for decoding only, or say what to return.
NEUTRAL = frozenset({"labels", "cache_position", "negative_prompt_ids", "negative_prompt_attention_mask"})
NEUTRAL |= {*models.LAST_LOGITS, *models.CACHE_NAMES, "eos_token_id", "pad_token_id", "bos_token_id"}
TOKEN_TYPES = frozenset({"token_type_ids", "mm_token_type_ids"})
PER_TOKEN = TOKEN_TYPES | {"inputs_embeds", "position_ids"}


def other_inputs(inputs: dict[str, Any]) -> set[str]:
    """The inputs, beside ids and mask, that the keys may depend on."""

    def has_tensor(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(map(has_tensor, value.values() if isinstance(value, dict) else value))
        return isinstance(value, Tensor)

    return {name for name in inputs.keys() - TOKEN_INPUTS - NEUTRAL if has_tensor(inputs[name])}


@dataclass
class Request:
    entry: "Entry"
    cache: Managed | None
    rows: int = 0
    length: int = 0
    """Of the prompts, before they are repeated for beams or samples; 0 if we cannot tell."""
    mask: Tensor | None = None
    others: frozenset[str] = frozenset()
    identity: Identity | None = None
    context: Any = None
    """A snapshot of one unpadded row that starts all the prompts, set aside for `prefill`."""
    may_replace: bool = False
    """Whether we may put our cache in place of the one that `generate` makes."""

    def is_for(self, entry: "Entry", cache: object) -> bool:
        return self.entry is entry and self.cache is cache


def open_request(entry: "Entry", cache: Managed | None, prompt: Any, options: dict[str, Any]) -> Request:
    """`options` are the keyword arguments of `generate`."""

    def setting(name: str) -> Any:
        configs = options.get("generation_config"), getattr(entry.model, "generation_config", None)
        found = options.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in found if value is not None), None)

    request = Request(entry, cache, others=frozenset(other_inputs(options)))
    if setting("is_assistant"):  # the main model's loop rolls this cache back itself
        return request
    if getattr(entry.config, "is_encoder_decoder", False):
        if cache is not None:
            cache.reset()
        return request
    request.may_replace = cache is None
    ids = options.get("input_ids") if prompt is None else prompt
    tokens = options["inputs_embeds"] if "inputs_embeds" in request.others else ids
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        if cache is not None:
            cache.reset()
        return request
    mask = options.get("attention_mask")
    if mask is not None and mask.shape[-1] != tokens.shape[1]:  # the caller passes only what follows the cache
        return request
    pad, eos = setting("pad_token_id"), setting("eos_token_id")
    if mask is None and tokens.ndim == 2 and pad is not None:
        mask = (
            None if eos is not None and int(pad) in torch.as_tensor(eos) else tokens != pad
        )  # as `generate` infers it
    request.rows, request.length, request.mask = len(tokens), tokens.shape[1], mask
    if cache is None:
        return request
    cache._check(
        entry.config,
        request.rows * max(setting("num_beams") or 1, setting("num_return_sequences") or 1),
        request.length,
    )
    request.identity = entry.attachment.identity()
    assisted = options.get("assistant_model") is not None or setting("prompt_lookup_num_tokens")
    resumable = (
        (models.RESUMES_ASSISTED or not assisted)
        and (models.RESUMES_CHUNKED_PREFILL or not setting("prefill_chunk_size"))
        and not setting("token_healing")
    )
    if not (resumable and _reuse(request, cache, tokens)):
        cache.reset()
    return request


def _reuse(request: Request, cache: Managed, tokens: Tensor) -> bool:
    history, config = cache._synced_history(), request.entry.config
    if not history.length:
        return False
    if history.length < request.length and bool((history.codes() == GIVEN).all()):
        return True
    known = history.identity is None or (request.identity is not None and request.identity.matches(history.identity))
    if not known or max(history.length, request.length) > plan.stable_positions(config) or plan.cuts_its_masks(config):
        return False
    # A later turn marks the cached images' tokens as such, without passing the images again.
    others = request.others - TOKEN_TYPES if history.media else request.others
    keepers = request.entry.attachment.offset_keepers
    if others or tokens.ndim != 2 or tokens.is_floating_point():
        return False
    if keepers and (not history.media or history.offsets is None):
        return False
    prompts = codes_of(tokens, request.mask)
    picks, length = history.best_rows(prompts[:, :-1])  # the last token is always fed, for its logits
    if cache._shiftable and not history.media and request.rows > 1 and bool((prompts[:, 0] == PAD).any()):
        row, shared = history.best_context(common_tokens(prompts))
        if shared and shared + int((prompts == PAD).sum(1).max()) >= length:
            request.context = cache.snapshot() if _keep(cache, [row], shared) else None
            return False
    offsets = history.offsets
    if length < max(history.media, 1) or not _keep(cache, picks, length):
        return False
    for module in keepers:
        assert offsets is not None
        module.rope_deltas = offsets[[pick % len(offsets) for pick in picks]].to(tokens.device)
    return True


def _keep(cache: Managed, picks: list[int], length: int) -> bool:
    picks = picks[:1] if len(set(picks)) == 1 else picks
    rows = None if picks == list(range(cache._rows)) else Rows.of(picks)
    if rows and len(picks) < cache._rows:  # whichever comes first should leave the other less to copy
        cache._select(rows)
        rows = None
    if any(store.obstacle(length) for store in cache._stores() if length < cache.get_seq_length()):
        return False
    cache.truncate(length)
    if rows:
        cache._select(rows)
    return True


def common_tokens(prompts: Tensor) -> Tensor:
    """The tokens that all left-padded prompts start with, short of the last token of any."""
    pads = (prompts == PAD).long().cumprod(1).sum(1)
    columns = torch.arange(max(prompts.shape[1] - int(pads.max()) - 1, 0), device=prompts.device)
    starts = prompts.take_along_dim(pads[:, None] + columns, 1)
    return starts[0, : int(((starts == starts[0]) & (starts != PAD)).all(0).long().cumprod(0).sum())]
