"""How many columns an update must return to fit the mask that the model has built, which differs by release."""

from torch import Tensor

from kvcompat.adapters import upstream
from kvcompat.adapters.upstream import Inputs
from kvcompat.errors import CacheError
from kvcompat.storage.fixed import FixedTail


def applied_window(window: int | None) -> int | None:
    """The window that a growing layer may apply. Before 4.56 masks have a column for every token."""
    return window if upstream.BUILDS_LAYERS else None


def cut_width(window: int, seen: int, tokens: int) -> int:
    """Gemma 2 and its kin, as written up to 4.52, cut the mask of a sliding layer to this many columns."""
    if tokens > 1 and seen and seen + tokens > window:
        raise CacheError(
            "on this release this model builds a wrong mask for several tokens that follow others past its "
            "sliding window; feed them one at a time, or upgrade to transformers 4.53"
        )
    return max(tokens, window)


def stated_window(options: Inputs) -> int | None:
    """The window of a layer that cuts its mask, which it names in the options of `update`."""
    return None if upstream.ASKS_MASK_SIZES else options.get("sliding_window")


class StaticWidths:
    """What a static cache has told the model about its next step. Eager steps attend to the live tokens only."""

    def __init__(self) -> None:
        self.promised: dict[int, None] = {}
        """The layers whose next update must fit the sizes that `promise` gave."""
        self.constant = False
        """Whether those are the sizes for a compiled step."""
        self.alibi_columns = 0
        """The width of an ALiBi that the model has built for the whole allocation."""
        self.live_widths: dict[int | None, int] = {}
        """The widths for an eager step, by sliding window, for a compiled layer within it."""
        self.compiled_within = False
        """Whether a compiled layer has been given a mask that was built in eager code."""

    def promise(self, tail: FixedTail, layers: int, tokens: int, compiled: bool, alibi_columns: int) -> tuple[int, int]:
        """The answer to `get_mask_sizes` outside a compiled graph."""
        self.promised, self.constant = dict.fromkeys(range(layers)), compiled or self.compiled_within
        live, first = tail.mask_sizes(tokens)
        self.live_widths[tail.window], self.alibi_columns = live, alibi_columns
        return _constant_width(tail, tokens) if self.constant else max(live, alibi_columns), first

    def eager(
        self, index: int, tail: FixedTail, tokens: int, options: Inputs, mask_columns: int | None, alibi_columns: int
    ) -> tuple[int, int] | None:
        """The `columns` for `FixedTail.append`. The last two arguments are those of `callers.Caller`."""
        stop, (live, first) = tail.seen + tokens, tail.mask_sizes(tokens)
        if self.promised.pop(index, False) is None:
            return _constant_width(tail, tokens) if self.constant else max(live, self.alibi_columns), first
        if window := stated_window(options):
            width = cut_width(window, tail.seen, tokens)
            return min(width, stop), max(stop - width, 0)
        if alibi_columns or not upstream.ASKS_MASK_SIZES:  # a mask that we were not asked about starts at column 0
            return max(stop, alibi_columns), 0
        return None if mask_columns in (0, live) else (stop if mask_columns == stop else tail.limit, 0)

    def compiled(self, index: int, tail: FixedTail, tokens: int, options: Inputs) -> tuple[int | None, Tensor | None]:
        """The last two arguments of `FixedTail.append_compiled`."""
        width, positions = None, options.get("cache_position")
        if index in self.promised:
            del self.promised[index]
            width = _constant_width(tail, tokens) if self.constant else self.live_widths.get(tail.window)
            if not self.constant:
                self.compiled_within = True
        if stated_window(options) and tail.window:
            width = max(tokens, tail.window)
        return width, positions[0] if positions is not None and positions.shape[0] == tokens else None


def _constant_width(tail: FixedTail, tokens: int) -> int:
    return tail.limit if tail.window is None else tail.window - 1 + tokens
