"""`Passes`: notice a forward pass of a model that is not attached, and one that stopped between two layers."""

from dataclasses import dataclass

NO_LAYER = 2**31


@dataclass
class Passes:
    """Follows the layer indices with which `update` is called."""

    last_layer: int = NO_LAYER
    last_layer_before: int = NO_LAYER
    """That of the pass before this one."""
    start: int = 0
    """How many tokens this pass found."""
    tokens: int = 0
    """How many it adds."""

    def enter(self, layer: int, seen: int, tokens: int) -> bool:
        """Note an update. True if it starts a new pass."""
        is_new = layer <= self.last_layer
        if is_new:
            self.last_layer_before, self.start, self.tokens = self.last_layer, seen, tokens
        self.last_layer = layer
        return is_new

    def is_gap(self, layer: int, seen: int, tokens: int) -> bool:
        """Whether this pass has gone beyond the last one, and finds a layer that missed it."""
        return layer > self.last_layer_before and seen < self.start and tokens == self.tokens

    def start_of(self, layer: int, seen: int) -> int:
        """The column of the tokens that a subclass is being given, which its first layer may have counted already."""
        self.enter(layer, seen, 0)
        return self.start
