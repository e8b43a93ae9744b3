"""Does one job for many files, on several cores when that pays. A file that is refused does not stop the others."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from kvcompat.errors import CacheError

Result = TypeVar("Result")
FILES_PER_WORKER = 32
MAX_WORKERS = 8


def _attempt(job: Callable[[Path], Result], path: Path) -> Result | CacheError:
    try:
        return job(path)
    except CacheError as error:
        return error


def _prepare_worker() -> None:
    # A syntax tree is a great many small objects, and the default threshold has the collector walk them over and over.
    gc.freeze()
    gc.set_threshold(200_000)


def each_file(job: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[tuple[Path, Result | CacheError]]:
    """The results in the order of the paths."""
    attempt = partial(_attempt, job)
    workers = min(os.cpu_count() or 1, len(paths) // FILES_PER_WORKER, MAX_WORKERS)
    if workers < 2:
        yield from zip(paths, map(attempt, paths), strict=True)
        return
    pool = ProcessPoolExecutor(workers, initializer=_prepare_worker)
    try:
        yield from zip(paths, pool.map(attempt, paths, chunksize=8), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
