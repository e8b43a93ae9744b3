"""Copies of a layer between host memory and a device. On CUDA they use pinned memory, and a side stream."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvcompat.storage.tensors import Pair

Arrival = Callable[[], Pair]
"""Makes the device's current stream wait for a copy, and returns it."""


class Link(Protocol):
    """How tensors travel between the host and one device."""

    def upload(self, pair: Pair) -> Arrival:
        """Start a copy to the device, beside the work that it is doing."""

    def download(self, pair: Pair) -> Pair:
        """A copy in host memory, which is complete on return, because users read and write it."""


class CudaLink:
    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def upload(self, pair: Pair) -> Arrival:
        with torch.cuda.stream(self.stream), torch.inference_mode(False):
            keys, values = (each.to(self.device, non_blocking=True) for each in pair)
        copied = self.stream.record_event()

        def arrive() -> Pair:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(copied)
            for each in (keys, values):  # or the side stream would reuse the memory while attention reads it
                each.record_stream(current)
            return keys, values

        return arrive

    def download(self, pair: Pair) -> Pair:
        with torch.inference_mode(False):
            keys, values = (torch.empty_like(each, device="cpu", pin_memory=True).copy_(each) for each in pair)
        return keys, values


LINKS: dict[str, Callable[[torch.device], Link]] = {"cuda": cache(CudaLink)}
"""By the kind of device. Others copy a layer when it is needed, with `Tensor.to`."""


class Prefetch(NamedTuple):
    """A copy on its way. The host's tensors stay the layer's own until it arrives, so users may read them meanwhile."""

    source: tuple[Tensor, Tensor]
    stamp: object
    """Changes if the layer does, which makes the copy useless."""
    arrive: Arrival
