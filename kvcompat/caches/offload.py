"""Offloading: a layer rests in host memory, and travels to the device while the layer before it computes."""

import torch

from kvcompat.adapters.layer import Layer
from kvcompat.caches.state import CacheState
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tail import Tail
from kvcompat.storage.tensors import Pair
from kvcompat.storage.transfer import LINKS, Prefetch
from kvcompat.torch_private import version


def fetch(state: CacheState, index: int, device: torch.device) -> None:
    """Before a layer's update: bring it to the device, and start on the next layer that rests on the host."""
    if device.type not in LINKS or torch.compiler.is_compiling():
        return
    link, prefetch, state.prefetch = LINKS[device.type](device), state.prefetch, None
    for at in range(index, len(state.layers)):
        layer = state.layers[at]
        if not isinstance(layer, Layer) or (pair := (tail := layer.store.tail).allocations()) is None:
            continue
        if pair[0].is_cpu:
            stamp = _stamp(tail, pair, device)
            # One that an interrupted pass has left behind is not trusted: rows may have been reordered in place.
            if prefetch is None or not index or prefetch.source[0] is not pair[0] or prefetch.stamp != stamp:
                prefetch = Prefetch(pair, stamp, link.upload(pair))
            if at > index:
                state.prefetch = prefetch
                return
            tail.relocate(*prefetch.arrive())


def put_back(store: LayerStore, device: torch.device) -> None:
    """After a layer's update on `device`: move it to host memory."""
    if (
        device.type in LINKS
        and not (store.spans or torch.compiler.is_compiling())
        and (pair := store.tail.allocations())
    ):
        store.tail.relocate(*LINKS[device.type](device).download(pair))
    elif device.type != "cpu":
        store.to(torch.device("cpu"))


def _stamp(tail: Tail, pair: Pair, device: torch.device) -> object:
    return tail.seen, tail.rows, version(pair[0]), version(pair[1]), device
