"""The cache that an attached `generate` uses when it is given none."""

import copy
import inspect
from collections.abc import Callable

from kvcompat.adapters import models, plan, upstream
from kvcompat.adapters.upstream import Config, Inputs, Model
from kvcompat.attaching.request import REQUEST
from kvcompat.caches.base import Cache
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.quantized import QuantizedCache
from kvcompat.caches.static import StaticCache


def make_cache(
    model: Model, inner: Callable[..., object], /, config: Config, inputs: Inputs, *args: object, **kwargs: object
) -> object:
    """Where `generate` puts a cache of transformers' into `inputs`, put ours of the same kind."""
    request = REQUEST.get()
    if request is None or request.attached.model is not model or model.config.is_encoder_decoder:
        return inner(config, inputs, *args, **kwargs)
    attachment, kind = request.attached.attachment, config.cache_implementation
    name = models.generate_keyword(attachment.signature.keyword)
    is_static = kind in models.STATIC_IMPLEMENTATIONS and not plan.cuts_its_masks(model.config)
    known = is_static or kind in (None, "dynamic", "quantized", "offloaded")
    if inputs.get(name) is not None or not config.use_cache or not known:
        return inner(config, inputs, *args, **kwargs)
    plain = config if kind is None else copy.copy(config)
    plain.cache_implementation = None
    result = inner(plain, inputs, *args, **kwargs)
    stock = models.cache_left_to_forward(model, plain) if inputs.get(name) is None else inputs[name]
    if type(stock) is not upstream.DynamicCache:  # the model has a cache class of its own
        if kind is not None:
            inputs.pop(name, None)
        return result if kind is None else inner(config, inputs, *args, **kwargs)
    cache: Cache
    if is_static:
        needed = inspect.signature(inner).bind(config, inputs, *args, **kwargs).arguments["max_cache_length"]
        attachment.static_length = max(attachment.static_length, needed, getattr(config, "max_cache_len", None) or 0)
        cache = StaticCache(model.config, max_cache_len=attachment.static_length, offloading="offloaded" in kind)
    elif kind == "quantized":
        settings = config.cache_config if isinstance(config.cache_config, dict | None) else vars(config.cache_config)
        cache = QuantizedCache(**{"config": model.config, **(settings or {})})
    else:
        cache = DynamicCache(offloading=kind == "offloaded")
        cache.kv_state.follow(plan.from_stock(stock.layers) if upstream.BUILDS_LAYERS else [])
    inputs[name] = cache
    request.take(cache, is_kept=bool(config.return_dict_in_generate))
    return result
