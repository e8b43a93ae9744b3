"""`PrefixStore`: the public face of an `Index`."""

import os
from pathlib import Path
from typing import NamedTuple

from kvcompat.adapters import release
from kvcompat.adapters.arguments import whole_number
from kvcompat.caches.store.folder import Folder
from kvcompat.caches.store.index import Index
from kvcompat.caches.store.tiers import Tiers
from kvcompat.errors import CacheError

DISK_BYTES = 2**34


class StoreStats(NamedTuple):
    """What a `PrefixStore` has done since it was made, and what it holds now."""

    requests: int
    """The calls of `generate` that were given no cache, and for which one of ours was made."""
    reused_tokens: int
    """The tokens of their prompts that came from the store. Padding does not count, nor do beams and samples."""
    computed_tokens: int
    """The other tokens of their prompts."""
    memory_bytes: int
    """On the model's device."""
    host_bytes: int
    disk_bytes: int


def _bytes(limit: object, name: str) -> int:
    """People write 2e9."""
    return whole_number(int(limit) if isinstance(limit, float) and limit.is_integer() else limit, name, 0)


class PrefixStore:
    """Keeps what an attached model has computed, so that each `generate` starts from its longest stored prefix.

    A prefix that several texts share is held once. Threads, and models, can share a store.

    Args:
        max_bytes: the most to keep on the model's device. The least recently used ends of texts leave first.
        path: a folder for what leaves memory. A later store on the same folder starts with its contents.
        max_disk_bytes: the most to keep under `path`; by default 16 GiB.
        max_host_bytes: the most to keep in host memory, between the two. By default as much as `max_bytes` if the
            model is on an accelerator, and otherwise nothing.

    Example:
        with kvcompat.PrefixStore(max_bytes=2**30, path="prefixes") as store:
            kvcompat.attach(model, store=store)
            model.generate(**prompt, namespace="tenant 7")
    """

    def __init__(
        self,
        max_bytes: int = 2**30,
        path: str | os.PathLike[str] | None = None,
        max_disk_bytes: int | None = None,
        *,
        max_host_bytes: int | None = None,
    ) -> None:
        release.require("PrefixStore")
        if path is None and max_disk_bytes is not None:
            raise CacheError("max_disk_bytes limits the folder, so it needs a path")
        max_bytes = _bytes(max_bytes, "max_bytes")
        disk = DISK_BYTES if max_disk_bytes is None else _bytes(max_disk_bytes, "max_disk_bytes")
        host = None if max_host_bytes is None else _bytes(max_host_bytes, "max_host_bytes")
        self.kv_index = Index(Tiers(max_bytes, host, None if path is None else Folder(path), disk))
        """This is not a public interface."""
        self.kv_index.scan()

    @property
    def max_bytes(self) -> int:
        """The limit of `nbytes`."""
        return self.kv_index.tiers.max_bytes

    @property
    def path(self) -> Path | None:
        """The folder, if there is one."""
        folder = self.kv_index.tiers.folder
        return None if folder is None else folder.path

    @property
    def nbytes(self) -> int:
        """The memory that the store holds on the model's device, with its own bookkeeping."""
        return self.stats.memory_bytes

    @property
    def stats(self) -> StoreStats:
        """`requests`, `reused_tokens`, `computed_tokens`, `memory_bytes`, `host_bytes` and `disk_bytes`."""
        index, tiers = self.kv_index, self.kv_index.tiers
        with index.lock:
            disk = 0 if tiers.folder is None else tiers.folder.nbytes
            return StoreStats(index.requests, index.reused, index.computed, tiers.main.nbytes, tiers.host.nbytes, disk)

    def flush(self) -> None:
        """Write to `path` what is only in memory, and learn of what other processes have written there."""
        with self.kv_index.lock:
            if not self.kv_index.is_closed:
                self.kv_index.scan()
                self.kv_index.tiers.flush()

    def close(self) -> None:
        """Flush, and free the memory. Later requests compute their whole prompts."""
        with self.kv_index.lock:
            self.flush()
            self.kv_index.is_closed = True
            self.kv_index.forget()

    def clear(self) -> None:
        """Forget every prefix, and delete the files that stores have written under `path`."""
        with self.kv_index.lock:
            self.kv_index.forget()
            if (folder := self.kv_index.tiers.folder) is not None:
                for name in {*folder.files, *(name for name, _ in folder.listing())}:
                    folder.delete(name)

    def __enter__(self) -> "PrefixStore":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        stats = self.stats
        parts = [f"nbytes={stats.memory_bytes:,} of {self.max_bytes:,}"]
        parts += [f"host_bytes={stats.host_bytes:,}"] if stats.host_bytes else []
        parts += [f"disk_bytes={stats.disk_bytes:,}", f"path={str(self.path)!r}"] if self.path else []
        share = stats.reused_tokens / max(stats.reused_tokens + stats.computed_tokens, 1)
        parts += [f"requests={stats.requests:,}", f"reused={share:.0%}", *(["closed"] * self.kv_index.is_closed)]
        return f"PrefixStore({', '.join(parts)})"
