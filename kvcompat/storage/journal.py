"""Gradient checkpointing for functions that use a cache: remember each cache as the forward pass found it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch
import torch.utils.checkpoint

from kvcompat.errors import CacheError

T = TypeVar("T")


class Restorable(Protocol):
    def snapshot(self) -> Any: ...

    def restore(self, snapshot: Any) -> None: ...


Journal = dict[int, tuple[Restorable, Any]]

OPEN: list[tuple[int, Journal]] = []
"""(thread, journal) for each checkpointed function that is running. Callers test it before they call `touch`."""


def touch(thing: Restorable, identity: object = None) -> None:
    """Note the state of something that a checkpointed function is about to use, if this is its first use."""
    key = id(thing if identity is None else identity)
    for thread, journal in tuple(OPEN):
        if thread == threading.get_ident() and key not in journal:
            journal[key] = thing, None  # taking the snapshot may touch it again
            journal[key] = thing, thing.snapshot()


@contextmanager
def _recording(journal: Journal) -> Iterator[None]:
    entry = threading.get_ident(), journal
    OPEN.append(entry)
    try:
        yield
    finally:
        OPEN[:] = [other for other in OPEN if other is not entry]


def _restore(journal: Journal) -> None:
    for thing, snapshot in journal.values():
        thing.restore(snapshot)


def backward_pass() -> int:
    """The number of the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def refuse_recomputation(born: int) -> None:
    """`born` is the `backward_pass` in which the cache was made: one made during a recomputation belongs to it."""
    if backward_pass() not in (-1, born) and all(thread != threading.get_ident() for thread, _ in OPEN):
        raise CacheError(
            "gradient checkpointing is recomputing a step that this cache has already taken, so the gradients would "
            "be wrong; use kvcompat.checkpoint in place of torch.utils.checkpoint, or kvcompat.attach(model)"
        )


def checkpoint(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`torch.utils.checkpoint.checkpoint` for a function that reads or updates caches, however it reaches them.

    The recomputation sees each cache as the forward pass saw it, and leaves it as it was.
    """
    if kwargs.pop("use_reentrant", False):
        raise CacheError("reentrant checkpointing hides cached tensors from autograd; drop use_reentrant=True")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    before: Journal = {}
    first = True

    def run(*args: Any, **kwargs: Any) -> T:
        nonlocal first
        if first:
            first = False
            with _recording(before):
                return fn(*args, **kwargs)
        now = {key: (thing, thing.snapshot()) for key, (thing, _) in before.items()}
        try:
            _restore(before)
            with _recording(now):
                return fn(*args, **kwargs)
        finally:
            _restore(now)

    result: T = torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, **kwargs)
    return result
