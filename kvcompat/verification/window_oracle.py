"""The oracles of `RollingCache` and `SinkCache`. They take the cache's sizes from it, and nothing else."""

import torch
from torch import Tensor, nn

from kvcompat.caches.rolling import RollingCache
from kvcompat.verification.oracle import Oracle, edited, hiding
from kvcompat.verification.steps import NotApplicable, Step
from kvcompat.verification.subject import Source, Subject


class RollingOracle(Oracle):
    """The uncached forward pass, in which each query sees the sinks and the latest tokens alone."""

    def __init__(self, subject: Subject, cache: RollingCache) -> None:
        super().__init__(subject)
        self.window, self.sinks = cache.window, cache.sinks

    def uncached(self, last: Step, steps: list[Step], source: Source, count: int) -> Tensor:
        if last.stop <= self.window:
            return super().uncached(last, steps, source, count)
        if self.subject.encodes or not self.subject.attentions:
            raise NotApplicable("past its window, no uncached forward pass equals this cache in this model")
        return self._past_window(last, steps, count)

    def _past_window(self, last: Step, steps: list[Step], count: int) -> Tensor:
        positions = newest = last.mask.cumsum(1) - 1
        if not self.subject.is_attached:  # the model then makes the mask, and a whole step sees one window
            ends = [step.stop - 1 for step in steps if step.stop <= last.stop for _ in range(step.start, step.stop)]
            newest = positions[:, ends]
        hidden = self._left_window(positions, newest)
        with edited(self.subject.attentions, lambda _, keys, values, mask: (keys, values, hiding(mask, hidden))):
            return self.subject.uncached(last.ids, last.mask, {}, count)

    def _left_window(self, positions: Tensor, newest: Tensor) -> Tensor:
        """(rows, 1, queries, columns), from each column's position and the newest that each query's window has."""
        columns = positions[:, None, None]
        return (columns >= self.sinks) & (columns <= newest[:, None, :, None] - self.window + self.sinks)


class SinkOracle(RollingOracle):
    """The same, but each query has its own copy of the sinks, just before the oldest token of its window.

    Rotary attention depends on distances alone, so this equals counting positions inside the window, in every layer.
    The model computes the copies itself, from the sink tokens at later positions.
    """

    def _past_window(self, last: Step, steps: list[Step], count: int) -> Tensor:
        if last.stop > self.subject.stable_positions:
            raise NotApplicable("the model would rescale its positions in an uncached pass over this text")
        if not last.mask.all():
            rows = (self.uncached(last.row(row), steps, {}, count) for row in range(len(last.ids)))
            return torch.cat([nn.functional.pad(each, (0, 0, count - each.shape[1], 0)) for each in rows])
        if not self.sinks:
            return super()._past_window(last, steps, count)
        positions, late = torch.arange(last.stop), last.stop - self.window
        hidden = self._left_window(positions[None], positions[None])
        hidden[..., self.window :, : self.sinks] = True
        not_own = positions[:, None] - self.window != torch.arange(late).repeat_interleave(self.sinks)
        moved = iter(self._moved_sinks(last.ids[:, : self.sinks], late))

        def edit(module: nn.Module, keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            # The model's own sliding window treats the copies as it does the sinks in a window that is just full.
            as_at_first = mask[:, :, self.window - 1 : self.window, : self.sinks].repeat(1, 1, last.stop, late)
            return (
                torch.cat([keys, next(moved)], 2),
                torch.cat([values, values[:, :, : self.sinks].repeat(1, 1, late, 1)], 2),
                torch.cat([hiding(mask, hidden), hiding(as_at_first, not_own)], 3),
            )

        with edited(self.subject.attentions, edit):
            return self.subject.uncached(last.ids, last.mask, {}, count)

    def _moved_sinks(self, ids: Tensor, copies: int) -> list[Tensor]:
        """For each call of attention, the keys of the sinks when they start at position 1, then at 2, and so on."""
        found: list[Tensor] = []

        def note(module: nn.Module, keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            found.append(torch.cat(keys.chunk(copies), 2))
            return keys, values, mask

        positions = torch.arange(1, copies + 1).repeat_interleave(len(ids))[:, None] + torch.arange(self.sinks)
        with edited(self.subject.attentions, note):
            self.subject.model(input_ids=ids.repeat(copies, 1), position_ids=positions.to(ids.device), use_cache=False)
        return found
