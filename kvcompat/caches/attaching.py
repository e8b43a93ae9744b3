"""`attach`, with the cache that an attached `generate` uses when it is given none."""

from typing import Any, TypeVar

from kvcompat.adapters import plan, upstream
from kvcompat.attention import attachment
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.errors import CacheError

M = TypeVar("M")


def _adopt(stock: Any) -> DynamicCache:
    cache = DynamicCache()
    cache._follow(plan.from_stock(getattr(stock, "layers", [])) if upstream.BUILDS_LAYERS else [])
    return cache


def attach(model: M) -> M:
    """Give `model` the fast attention path and prefix reuse in `generate`, and return it. `detach` undoes this."""
    attachment.attach(model, _adopt)
    return model


def attach_for(model: Any, feature: str) -> Any:
    """Attach a model for a cache that needs the seam, and return it; leave an unfit model as it was."""
    was_attached = attachment.is_attached(model)
    attached = attachment.attach(model, _adopt)
    try:
        attached.require_seam(feature)
        if plan.cuts_its_masks(attached.root.config):
            raise CacheError(
                f"{feature} needs masks that cover every token, which this model builds from transformers 4.53"
            )
    except CacheError:
        if not was_attached:
            attachment.detach(model)
        raise
    return attached.root
