"""The methods of an attached model. Each gets the model, and then the method that it would have had."""

from collections.abc import Callable
from functools import partial

import torch

from kvcompat.adapters import callers, models
from kvcompat.adapters.inputs import new_tokens, pop_cache
from kvcompat.adapters.upstream import Inputs, Model, Output
from kvcompat.attaching import forward as by_hand
from kvcompat.attaching.attachment import MARK, AttachedModel
from kvcompat.attaching.request import REQUEST, Request
from kvcompat.attaching.step import Runner
from kvcompat.attaching.stored import StoredRequest, pop_namespace
from kvcompat.caches.base import Cache
from kvcompat.caches.context import CURRENT
from kvcompat.errors import CacheError
from kvcompat.reuse.codes import UNKNOWN


def forward(model: Model, inner: Callable[..., Output], /, *args: object, **kwargs: object) -> Output:
    signature = getattr(model, MARK).signature
    named = {name: args[index] for index, name in enumerate(signature.positional[: len(args)])}
    if signature.keyword is None or len(named) < len(args) or named.keys() & kwargs.keys():
        return inner(*args, **kwargs)
    inputs = {**named, **kwargs}
    if (cache := pop_cache(inputs)) is None:
        return inner(**inputs)
    if torch.compiler.is_compiling():
        if isinstance(cache, Cache):
            if error := cache.kv_policy.compile_error:
                raise CacheError(f"{type(cache).__name__} cannot work in a compiled model: {error}")
            cache.kv_state.unrecorded = UNKNOWN
        return inner(**inputs, **{signature.keyword: cache})
    if (outer := CURRENT.get()) is not None and outer.cache is cache:  # a model within a model
        return inner(**inputs, **{signature.keyword: cache})
    request = REQUEST.get()
    in_generate = request is not None and request.attached.model is model
    if request is not None and in_generate and request.cache is cache:
        return request.forward(Runner(request.attached, inner), inputs)
    tokens, is_ours = new_tokens(inputs, signature.prefix), isinstance(cache, Cache)
    inspect = (tokens is None or tokens.shape[1] > 1) and not (is_ours and cache.kv_state.is_scratch)
    runner = Runner(
        request.attached if request is not None and in_generate else AttachedModel.of(model, inspect), inner
    )
    if not is_ours or cache.kv_state.is_scratch:
        return runner.run(inputs, cache)
    with cache.kv_state.lock:
        return by_hand.forward(runner, inputs, cache)


def generate(model: Model, inner: Callable[..., Output], /, *args: object, **kwargs: object) -> Output:
    if (cache := pop_cache(kwargs)) is not None:
        kwargs[models.generate_keyword(getattr(model, MARK).signature.keyword)] = cache
    store = getattr(model, MARK).store
    if store is None and "namespace" in kwargs and "namespace" not in getattr(model, MARK).signature.parameters:
        raise CacheError("namespace= needs a store; call attach(model, store=PrefixStore()) first")
    namespace = None if store is None else pop_namespace(kwargs)
    given = {**dict(zip(("inputs", "generation_config"), args, strict=False)), **kwargs}
    if (outer := REQUEST.get()) is not None and cache is not None and outer.cache is cache:
        outer.show_contents()  # it only passes its work on to this call
        outer.cache = None
    # The main model's loop rolls an assistant's cache back itself.
    is_assistant = models.generation_setting(model, given, "is_assistant")
    kind = Request if store is None else partial(StoredRequest, index=store.kv_index, namespace=namespace)
    request = None if is_assistant else kind(AttachedModel.of(model, inspect=True), kwargs, given)
    token = REQUEST.set(request)
    try:
        if request is None or not (cache is None or isinstance(cache, Cache)):
            return inner(*args, **kwargs)
        if cache is not None and not cache.has_own_update:
            request.chunk_by_ourselves()
        with request.serving(cache):
            return inner(*args, **kwargs)
    finally:
        REQUEST.reset(token)


def prepare_inputs(model: Model, inner: Callable[..., Inputs], /, *args: object, **kwargs: object) -> Inputs:
    """This is never compiled, so it is where the steps of `generate` are recorded."""
    request = REQUEST.get()
    if request is None or request.attached.model is not model or request.cache is None or request.is_preparing:
        return inner(*args, **kwargs)
    if isinstance(mask := kwargs.get("attention_mask"), torch.Tensor) and mask.ndim == 2:
        request.cache.kv_policy.check_size(*mask.shape)  # before some releases fail in building their mask
    state, request.is_preparing = request.cache.kv_state, True
    state.next_step_is_compiled = request.has_begun and callers.runs_compiled(model)
    try:
        return request.prepared(inner(*args, **kwargs), kwargs)
    finally:
        state.next_step_is_compiled, request.is_preparing = None, False
