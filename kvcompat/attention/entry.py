"""The `forward` and `generate` of one attached model."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from kvcompat.adapters import models, release, upstream
from kvcompat.attention import training
from kvcompat.attention.prefill import prefill
from kvcompat.attention.recording import record
from kvcompat.attention.request import Request, open_request
from kvcompat.attention.step import LOCAL, Managed, Step, new_tokens
from kvcompat.errors import CacheError

if TYPE_CHECKING:
    from kvcompat.attention.attachment import Attachment


def _pop_cache(kwargs: dict[str, Any]) -> Any:
    found = None
    for name in models.CACHE_NAMES:
        cache = kwargs.pop(name, None)
        if cache is not None and found is not None and cache is not found:
            raise CacheError("past_key_values= and cache= are two names of one argument; pass only one of them")
        found = found if cache is None else cache
    return found


class Entry:
    def __init__(self, attachment: "Attachment", model: Any) -> None:
        self.attachment, self.model, self.inner = attachment, model, model.forward
        parameters = inspect.signature(model.forward).parameters
        self.parameters = frozenset(parameters)
        self.positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.keyword = models.cache_keyword(parameters)

    @property
    def config(self) -> Any:
        return self.model.config

    def forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = {name: args[index] for index, name in enumerate(self.positional[: len(args)])}
        if self.keyword is None or not self.attachment.active or len(named) < len(args) or named.keys() & kwargs.keys():
            return inner(*args, **kwargs)
        inputs = {**named, **kwargs}
        cache: Any = _pop_cache(inputs)
        if cache is None:
            return inner(**inputs)
        if torch.compiler.is_compiling():
            return inner(**inputs, **{self.keyword: cache})
        outer, request = LOCAL.step, LOCAL.request
        if outer is not None and outer.inputs.get(outer.entry.keyword or "") is cache:  # a model within a model
            return inner(**inputs, **{self.keyword: cache})
        if request is None or not request.is_for(self, cache):
            return self.step(inputs, cache, None)
        tokens = new_tokens(inputs)
        if tokens is not None and cache.get_seq_length() < request.length and len(tokens) % request.rows == 0:
            return prefill(request, cache, inputs, tokens)
        return self.step(inputs, cache, request)

    def step(self, given: dict[str, Any], cache: Any, request: Request | None) -> Any:
        """One forward pass. If it fails, a cache of ours is left as it was."""
        assert self.keyword is not None
        managed = cache if isinstance(cache, Managed) and not cache._customised else None
        step = Step(self, {**given, self.keyword: cache}, managed, request)
        self.attachment.register()
        learning = self.model.training and torch.is_grad_enabled()
        checkpoints = training.checkpointing(step, cache) if learning else nullcontext()
        if managed is None:
            with step.running(), checkpoints:
                return self.inner(**step.inputs)
        history, seen = managed._synced_history(), managed.get_seq_length()
        managed._begin(step)
        try:
            with step.running(), checkpoints:
                output = self.inner(**step.inputs)
            # On some releases `generate` also hands the cache to the encoder, which has no use for it.
            expected = self.model is self.attachment.root and given.get("use_cache") is not False
            if expected and managed.get_seq_length() == seen and models.counts_tokens(managed):
                raise CacheError(
                    f"{type(self.model).__name__} did not write to the cache. If it takes only tuples on transformers "
                    f"{release.INSTALLED}, pass `cache.to_legacy_cache() or None`"
                )
            record(step, history, managed.get_seq_length(), given)
            managed._end(step)
        except BaseException:
            managed._abort(seen)
            raise
        return output

    def generate(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.attachment.active:
            return inner(*args, **kwargs)
        cache = _pop_cache(kwargs)
        if cache is not None:
            kwargs[models.generate_keyword(self.keyword)] = cache
        options = {**dict(zip(("inputs", "generation_config"), args, strict=False)), **kwargs}
        ours = cache is None or (isinstance(cache, Managed) and not cache._customised)
        outer = LOCAL.request
        LOCAL.request = open_request(self, cache, options.get("inputs"), options) if ours else None
        try:
            return inner(*args, **kwargs)
        finally:
            LOCAL.request = outer

    def make_cache(
        self, inner: Callable[..., Any], /, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Where `generate` makes its default cache, make ours."""
        result, request = inner(config, inputs, *args, **kwargs), LOCAL.request
        name = models.generate_keyword(self.keyword)
        stock = inputs[name] if inputs.get(name) is not None else models.cache_left_to_forward(self.model, config)
        plain = type(stock) is upstream.DynamicCache and not getattr(stock, "offloading", False) and config.use_cache
        if plain and request is not None and request.entry is self and request.may_replace:
            inputs[name] = request.cache = self.attachment.adopt(stock)
            request.identity = self.attachment.identity() if config.return_dict_in_generate else None
        return result
