"""`gradient_checkpointing_enable()` for a forward pass with a cache, which transformers drops or appends to twice."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from torch import nn

from kvcompat.adapters import models
from kvcompat.adapters.native import parts_of_stock
from kvcompat.caches.base import Cache
from kvcompat.caches.context import ForwardContext
from kvcompat.storage import journal


@contextmanager
def replaced(module: nn.Module, name: str, value: object) -> Iterator[None]:
    state, missing = vars(module), object()
    before, state[name] = state.get(name, missing), value
    try:
        yield
    finally:
        if before is missing:
            del state[name]
        else:
            state[name] = before


@contextmanager
def _switched_off(flagged: list[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in flagged:
            stack.enter_context(replaced(module, "gradient_checkpointing", False))
        yield


@contextmanager
def checkpointing(context: ForwardContext, running: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Checkpoint the same layers as transformers would, but through our journal. `running` enters the pass again."""
    flagged, layers = models.checkpointed_layers(context.model)

    def run(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        # The recomputation comes after the forward pass has ended, and perhaps on another thread.
        for part in () if isinstance(context.cache, Cache) else parts_of_stock(context.cache):
            journal.touch(part.layer, part.snapshot)
        with _switched_off(flagged), running():
            return forward(*args, **kwargs)

    def checkpointed(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return journal.checkpoint(partial(run, forward, **kwargs), *args)

    with _switched_off(flagged), ExitStack() as stack:
        for layer in layers:
            stack.enter_context(replaced(layer, "forward", partial(checkpointed, layer.forward)))
        yield
