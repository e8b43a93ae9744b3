"""Key-value caches for Hugging Face transformers that behave the same on every release.

Names load on first use, so importing the package imports neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvcompat.errors import CacheError as CacheError

if TYPE_CHECKING:
    from kvcompat.downstream.installer import install as install
    from kvcompat.downstream.installer import uninstall as uninstall

_HOMES = {
    "CacheError": "errors",
    "install": "downstream.installer",
    "uninstall": "downstream.installer",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvcompat' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"kvcompat.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
