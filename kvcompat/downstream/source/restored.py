"""The removed names that `install()` brings back. It is listed here because the shims themselves import torch."""

import re

from kvcompat.downstream.source.caches import PROVIDED

RESTORED = re.compile(rf"transformers\.(cache_utils\.)?({'|'.join(sorted(PROVIDED))})")


def is_restored(origin: str) -> bool:
    return bool(RESTORED.fullmatch(origin))
