"""Notice a forward pass that stopped between two layers."""

from kvcompat.storage.base import State

_NEVER = 2**31


class Passes:
    """Follows the layer indices with which a model calls `update`."""

    def __init__(self) -> None:
        self.layer = _NEVER
        """The last layer that was updated."""
        self.reach = _NEVER
        """The last layer of the pass before this one."""
        self.start = self.tokens = 0
        """How many tokens this pass found, and how many it adds."""

    def finds_gap(self, layer: int, seen: int, tokens: int) -> bool:
        """Whether this pass has gone beyond the last one, and finds a layer that missed it."""
        if layer <= self.layer:
            self.reach, self.start, self.tokens = self.layer, seen, tokens
        self.layer = layer
        return self.is_gap(layer, seen, tokens)

    def is_gap(self, layer: int, seen: int, tokens: int) -> bool:
        return layer > self.reach and seen < self.start and tokens == self.tokens

    def state(self) -> State:
        return {"last_layer": None if self.layer == _NEVER else self.layer}

    def load(self, state: State) -> None:
        self.layer = _NEVER if state["last_layer"] is None else state["last_layer"]
