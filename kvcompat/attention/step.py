"""One forward pass of an attached model, and what a cache must offer to take part in it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from kvcompat.adapters import models
from kvcompat.adapters.surface import Surface
from kvcompat.attention.deferred import Context
from kvcompat.attention.history import History
from kvcompat.attention.masks import Mask
from kvcompat.errors import CacheError

if TYPE_CHECKING:
    from kvcompat.attention.entry import Entry
    from kvcompat.attention.request import Request

_MASKS_KEPT = 4


class _Local(threading.local):
    step: "Step | None" = None
    request: "Request | None" = None


LOCAL = _Local()


class Managed(Surface):
    """The hooks by which an attached model drives a cache."""

    _step: "Step | None" = None
    _history: History
    _stackable = False
    """Whether rows that were computed apart can be put together."""
    _marks_prompt = False
    """Whether the cache acts on the end of the prompt, so that no forward pass may run across it."""
    _customised = False
    """Whether a user's subclass overrides `update`, so that nothing may be assumed about its contents."""

    @property
    def _shiftable(self) -> bool:
        """Whether left-padded rows can share what the cache holds."""
        return self._stackable

    def _check(self, config: Any, rows: int, tokens: int) -> None:
        """Refuse a model, or a batch of this many rows and tokens in all, that cannot fit."""

    def _wants_seam(self, step: "Step") -> bool:
        """Whether attention must go through `seam`, because the keys alone do not say what each query sees."""
        return False

    def _begin(self, step: "Step") -> None:
        """Before the forward pass. It may refuse, or change `step.inputs`."""

    def _end(self, step: "Step") -> None:
        """After a forward pass that succeeded."""

    def _abort(self, seen: int) -> None:
        """After a forward pass that failed, which began with `seen` tokens."""
        raise NotImplementedError

    def _synced_history(self) -> History:
        raise NotImplementedError

    def _fresh(self) -> "Managed":
        """An empty cache with the same settings."""
        raise NotImplementedError

    def snapshot(self) -> Any:
        raise NotImplementedError

    def restore(self, snapshot: Any) -> None:
        raise NotImplementedError


def new_tokens(inputs: dict[str, Any], prefix: str = "") -> Tensor | None:
    """The ids, or else the embeddings, that a decoder is given."""
    ids = inputs.get(f"{prefix}input_ids")
    tokens = inputs.get(f"{prefix}inputs_embeds") if ids is None else ids
    return tokens if isinstance(tokens, Tensor) and tokens.ndim > 1 else None


class Step:
    def __init__(
        self, entry: "Entry", inputs: dict[str, Any], cache: Managed | None, request: "Request | None"
    ) -> None:
        self.entry, self.inputs, self.cache, self.request = entry, inputs, cache, request
        self.needs_seam = cache is not None and cache._wants_seam(self)
        # With `output_attentions` some releases leave SDPA for eager attention, which must stay their choice.
        wants_weights = inputs.get("output_attentions") or getattr(entry.config, "output_attentions", False)
        self.seam = self.needs_seam or (not wants_weights and entry.attachment.has_seam)
        self.memo: dict[Any, Any] = {}
        """For a cache to keep what all its layers need."""
        self.reworked: Context | None = None
        """An evicted layer whose keys the model is working on, so that they will come to the seam as plain tensors."""
        self._masks: list[Mask] = []
        self._known: dict[Any, Any] = {}

    @property
    def prefix(self) -> str:
        """What the names of the decoder's inputs start with."""
        return "decoder_" if "decoder_input_ids" in self.entry.parameters else ""

    @property
    def tokens(self) -> Tensor:
        tokens = new_tokens(self.inputs, self.prefix)
        if tokens is None:
            raise CacheError(f"{type(self.cache).__name__} needs input_ids or inputs_embeds of a decoder")
        return tokens

    def padding_mask(self, columns: int) -> Tensor | None:
        """The (rows, `columns`) mask of real tokens that ends with this step's, or None if all are real."""
        mask = self.inputs.get(f"{self.prefix}attention_mask")
        if mask is None:
            return None
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] < columns:
            raise CacheError(
                f"{type(self.cache).__name__} needs a two-dimensional attention_mask that covers {columns} tokens, "
                "or none"
            )
        return mask[:, mask.shape[1] - columns :] != 0

    # Reading a config is slow, and every layer would do so twice.

    def implementation(self, config: Any) -> str:
        if (key := id(config)) not in self._known:
            self._known[key] = config._attn_implementation or "eager"
        return self._known[key]  # type: ignore[no-any-return]

    def own_attention(self, module: Any) -> tuple[Any, frozenset[str] | None]:
        """The function that the module would call, and its `models.extras_of`."""
        config = module.config.real
        if (key := (type(module), id(config))) not in self._known:
            function = models.own_attention(module, self.implementation(config))
            self._known[key] = function, models.extras_of(function)
        return self._known[key]  # type: ignore[no-any-return]

    def mask(self, tensor: Tensor | None) -> Mask | None:
        if tensor is None:
            return None
        for known in self._masks:
            if known.tensor is tensor:
                return known
        self._masks = [Mask(tensor), *self._masks[: _MASKS_KEPT - 1]]
        return self._masks[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        cache, outer = self.cache, LOCAL.step
        before = None if cache is None else cache._step
        LOCAL.step = self
        if cache is not None:
            cache._step = self
        try:
            yield
        finally:
            LOCAL.step = outer
            if cache is not None:
                cache._step = before
