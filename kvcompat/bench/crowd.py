"""A `PrefixStore` with very many conversations of a tiny model: what it costs beside the model's own work."""

import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

import kvcompat
from kvcompat.adapters import loading
from kvcompat.caches.store.tree import Needs
from kvcompat.reuse import fingerprint, user_code

CONVERSATIONS, BATCH, SYSTEM_TOKENS, OWN_TOKENS = 10_000, 25, 64, 32
MAX_BYTES = 64 * 2**20
"""About a third of what the conversations take."""


def _resident_bytes() -> int | None:
    pages = Path("/proc/self/statm")
    return int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if pages.exists() else None


def measure(scale: float) -> dict[str, float | None]:
    """Run this before anything large has been freed, or the store grows into that memory unseen."""
    model, count = loading.tiny_model(), max(round(CONVERSATIONS * scale), BATCH)
    ids = torch.randint(model.config.vocab_size, (count, SYSTEM_TOKENS + OWN_TOKENS), generator=torch.Generator())
    ids[:, :SYSTEM_TOKENS], max_bytes = ids[0, :SYSTEM_TOKENS].clone(), round(MAX_BYTES * scale)

    def ask(batch: torch.Tensor) -> None:
        model.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=1, pad_token_id=0)

    def lookup_ms(store: kvcompat.PrefixStore, rows: torch.Tensor) -> float:
        index, times = store.kv_index, []
        for row in rows:
            start = time.perf_counter()
            scope = index.scope(None, identity)
            index.read(store, scope, [index.find(scope, row.numpy().tobytes(), Needs(None, False))], model.device)
            times.append(time.perf_counter() - start)
        index.release(store)
        return round(median(times) * 1e3, 3)

    with TemporaryDirectory() as folder:
        store = kvcompat.PrefixStore(max_bytes, folder)
        kvcompat.attach(model, store=store)
        for _ in range(2):  # what the first requests import and allocate is not the store's
            ask(ids[:BATCH])
        store.clear()
        identity, before, most = fingerprint.take(model, user_code.inspect(model)), _resident_bytes(), 0
        for batch in ids.split(BATCH):  # type: ignore[no-untyped-call]
            ask(batch)
            most = max(most, _resident_bytes() or 0)
        in_memory, on_disk = lookup_ms(store, ids[-count // 50 :]), lookup_ms(store, ids[: count // 50 + 1])
        store.close()
        start = time.perf_counter()
        kvcompat.PrefixStore(max_bytes, folder)
        opening = time.perf_counter() - start
    return {
        "stored conversations": count,
        "lookup ms": in_memory,
        "lookup from disk ms": on_disk,
        "opening the folder s": round(opening, 2),
        "growth of the process over max_bytes": None if before is None else round((most - before) / max_bytes, 2),
    }
