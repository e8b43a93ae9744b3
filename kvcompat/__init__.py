"""Key-value caches for Hugging Face transformers that behave the same on every release.

Names load on first use, so importing the package imports neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvcompat.errors import CacheError as CacheError

if TYPE_CHECKING:
    from kvcompat.attaching.compressed import CompressedCache as CompressedCache
    from kvcompat.attaching.models import attach as attach
    from kvcompat.attaching.models import detach as detach
    from kvcompat.caches.base import Cache as Cache
    from kvcompat.caches.base import stack as stack
    from kvcompat.caches.dynamic import DynamicCache as DynamicCache
    from kvcompat.caches.dynamic import OffloadedCache as OffloadedCache
    from kvcompat.caches.encoder_decoder import EncoderDecoderCache as EncoderDecoderCache
    from kvcompat.caches.loading import load as load
    from kvcompat.caches.quantized import QuantizedCache as QuantizedCache
    from kvcompat.caches.repeat import DynamicCacheWithRepeat as DynamicCacheWithRepeat
    from kvcompat.caches.rolling import RollingCache as RollingCache
    from kvcompat.caches.rolling import SinkCache as SinkCache
    from kvcompat.caches.static import HybridCache as HybridCache
    from kvcompat.caches.static import OffloadedStaticCache as OffloadedStaticCache
    from kvcompat.caches.static import SlidingWindowCache as SlidingWindowCache
    from kvcompat.caches.static import StaticCache as StaticCache
    from kvcompat.caches.store.prefix_store import PrefixStore as PrefixStore
    from kvcompat.compression.evidence import Evidence as Evidence
    from kvcompat.downstream.installer import install as install
    from kvcompat.downstream.installer import uninstall as uninstall
    from kvcompat.downstream.pinning import pin as pin
    from kvcompat.storage.journal import checkpoint as checkpoint
    from kvcompat.verification.verifier import verify as verify

_HOMES = {
    "Cache": "caches.base",
    "CacheError": "errors",
    "CompressedCache": "attaching.compressed",
    "DynamicCache": "caches.dynamic",
    "DynamicCacheWithRepeat": "caches.repeat",
    "EncoderDecoderCache": "caches.encoder_decoder",
    "Evidence": "compression.evidence",
    "HybridCache": "caches.static",
    "OffloadedCache": "caches.dynamic",
    "OffloadedStaticCache": "caches.static",
    "PrefixStore": "caches.store.prefix_store",
    "QuantizedCache": "caches.quantized",
    "RollingCache": "caches.rolling",
    "SinkCache": "caches.rolling",
    "SlidingWindowCache": "caches.static",
    "StaticCache": "caches.static",
    "attach": "attaching.models",
    "checkpoint": "storage.journal",
    "detach": "attaching.models",
    "install": "downstream.installer",
    "pin": "downstream.pinning",
    "load": "caches.loading",
    "stack": "caches.base",
    "uninstall": "downstream.installer",
    "verify": "verification.verifier",
}
__all__ = sorted(_HOMES)


if not TYPE_CHECKING:  # so that a type checker reports a name that does not exist

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'kvcompat' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"kvcompat.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
