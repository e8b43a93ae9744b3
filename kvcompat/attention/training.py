"""`gradient_checkpointing_enable()` for a forward pass with a cache, which transformers drops or appends to twice."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from kvcompat.adapters import models
from kvcompat.adapters.foreign import Foreign, parts_of_stock
from kvcompat.attention.step import Managed, Step
from kvcompat.storage import journal


@contextmanager
def replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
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
def checkpointing(step: Step, cache: Any) -> Iterator[None]:
    """Checkpoint the same layers as transformers would, but through our journal."""
    flagged, layers = models.checkpointed_layers(step.entry.model)

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The recomputation comes after the forward pass has ended, and perhaps on another thread.
        if not isinstance(cache, Managed):
            for part in parts_of_stock(cache):
                journal.touch(Foreign(part), part)
        with _switched_off(flagged), step.running():
            return forward(*args, **kwargs)

    def checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return journal.checkpoint(partial(run, forward, **kwargs), *args)

    with _switched_off(flagged), ExitStack() as stack:
        for layer in layers:
            stack.enter_context(replaced(layer, "forward", partial(checkpointed, layer.forward)))
        yield
