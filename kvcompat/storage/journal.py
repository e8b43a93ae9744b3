"""Gradient checkpointing for functions that use a cache: remember each cache as the forward pass found it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.utils.checkpoint

from kvcompat.errors import CacheError
from kvcompat.torch_private import backward_pass

T = TypeVar("T")


Snapshot = Callable[[], Callable[[], None]]
"""Takes a snapshot of something, and returns the function that restores it."""
Journal = dict[int, tuple[Snapshot, Callable[[], None]]]

OPEN: list[tuple[int, Journal]] = []
"""(thread, journal) for each checkpointed function that is running. Callers test it before they call `touch`."""


def touch(thing: object, snapshot: Snapshot) -> None:
    """Note the state of something that a checkpointed function is about to use, if this is its first use."""
    for thread, journal in tuple(OPEN):
        if thread == threading.get_ident() and id(thing) not in journal:
            journal[id(thing)] = snapshot, lambda: None  # taking the snapshot may touch it again
            journal[id(thing)] = snapshot, snapshot()


@contextmanager
def _recording(journal: Journal) -> Iterator[None]:
    entry = threading.get_ident(), journal
    OPEN.append(entry)
    try:
        yield
    finally:
        OPEN[:] = [other for other in OPEN if other is not entry]


def _restore(journal: Journal) -> None:
    for _, restore in journal.values():
        restore()


def refuse_recomputation(born: int) -> None:
    """`born` is the `backward_pass` in which the cache was made: one made during a recomputation belongs to it."""
    if backward_pass() not in (-1, born) and all(thread != threading.get_ident() for thread, _ in OPEN):
        raise CacheError(
            "gradient checkpointing is recomputing a step that this cache has already taken, so the gradients would "
            "be wrong; use kvcompat.checkpoint in place of torch.utils.checkpoint, or kvcompat.attach(model)"
        )


def checkpoint(fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """`torch.utils.checkpoint.checkpoint` for a function that reads or updates caches, however it reaches them.

    The recomputation sees each cache as the forward pass saw it, and leaves it as it was.

    Args:
        fn: the function to checkpoint.
        args: its positional arguments.
        kwargs: its keyword arguments, and those of torch's `checkpoint`.

    Example:
        loss = kvcompat.checkpoint(lambda ids: model(ids, labels=ids, past_key_values=cache).loss, chunk)
    """
    if kwargs.pop("use_reentrant", False):
        raise CacheError("reentrant checkpointing hides cached tensors from autograd; drop use_reentrant=True")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    before: Journal = {}
    first = True

    def run(*args: object, **kwargs: object) -> T:
        nonlocal first
        if first:
            first = False
            with _recording(before):
                return fn(*args, **kwargs)
        now = {key: (snapshot, snapshot()) for key, (snapshot, _) in before.items()}
        try:
            _restore(before)
            with _recording(now):
                return fn(*args, **kwargs)
        finally:
            _restore(now)

    result: T = torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, **kwargs)  # type: ignore[arg-type]
    return result
