"""Capturing work in a graph, and finding out beforehand whether a replay would do what the Python does."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvcompat.kernels.operator import CannotCapture

Work = Callable[[], list[Tensor]]
"""Reads and writes tensors at fixed addresses. Doing it twice is the same as doing it once."""
Capture = Callable[[Work, torch.device], Work]
"""Returns a replay of the work, which runs none of its Python, and returns the same tensors each time."""


@cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    """One for all graphs, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def capture_cuda(work: Work, device: torch.device) -> Work:
    """The graph has a memory pool of its own, which is given up with the result."""
    graph, stream, current = torch.cuda.CUDAGraph(), _side_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            work()  # kernels are compiled, planned and checked now, which a capture does not allow
            stream.synchronize()
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                graph.capture_end()
    finally:
        current.wait_stream(stream)

    def replay() -> list[Tensor]:
        with torch.cuda.device(device):
            graph.replay()
        return outputs

    return replay


CAPTURES: dict[str, Capture] = {"cuda": capture_cuda}
"""By the kind of device."""

# These bring a value to the host, or make a tensor whose shape depends on values.
_READS_VALUES = frozenset({"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "__contains__"})
_READS_VALUES |= {"__bool__", "__int__", "__index__", "__float__", "__array__", "__repr__", "__format__"}
_READS_VALUES |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


class Audit(TorchFunctionMode):
    """Lists the calls of torch, with all that a graph would freeze of them, and refuses those that it cannot hold.

    If two steps at different lengths make equal lists, no number that depends on the length would be frozen.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls: list[object] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Iterable[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS_VALUES or (name == "where" and len(args) + len(kwargs) == 1):
            raise CannotCapture(f"the model calls {name} on a tensor")
        if name in ("__getitem__", "__setitem__"):
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                if isinstance(index, Tensor) and index.dtype == torch.bool and name == "__getitem__":
                    raise CannotCapture("the model picks items by a mask")
                if isinstance(index, Tensor) and not index.ndim:
                    raise CannotCapture("the model uses a tensor as a number")
        if name != "__get__":  # reading a shape or a dtype freezes nothing by itself
            self.calls.append((name, self._outline(args), self._outline(list(kwargs.items()))))
        return func(*args, **kwargs)

    def _outline(self, value: object) -> object:
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, torch.nn.Parameter) or value.device != self.device:
                raise CannotCapture(f"the model uses a {type(value).__name__} on {value.device}")
            return value.shape, value.dtype, value.stride(), value.storage_offset()
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        return [self._outline(each) for each in value] if isinstance(value, list | tuple) else repr(value)
