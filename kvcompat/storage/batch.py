"""`Batch`: where each row starts and ends. A step reads its padding into this once, for all layers."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor


@dataclass(eq=False)
class Batch:
    """The columns of one step's rows, with the step's own tokens last."""

    starts: tuple[int, ...]
    """Each row's left padding."""
    length: int
    device: torch.device
    non_pad_mask: Tensor | None = None
    """(rows, length) booleans, only if a row has padding after its first token."""
    fast: bool = False
    """Whether the step may use the Triton kernel."""
    plans: dict[object, object] = field(default_factory=dict, init=False, repr=False)
    """Where a kernel keeps what it has worked out about this step, for the next layer."""

    @classmethod
    def of(cls, attention_mask: Tensor | None, rows: int, length: int, device: torch.device) -> "Batch":
        """`attention_mask` is a (rows, length) padding mask, or None if every token is real."""
        if attention_mask is None:
            return cls((0,) * rows, length, device)
        real = (attention_mask != 0).expand(rows, length)
        starts, counts = torch.stack([real.view(torch.uint8).argmax(1), real.sum(1)]).tolist()
        left_only = all(start + count == length for start, count in zip(starts, counts, strict=True))
        return cls(tuple(starts), length, device, None if left_only else real.to(device))

    @classmethod
    def on_device(cls, bounds: Tensor, non_pad_mask: Tensor) -> "Batch":
        """For a kernel that reads `bounds`. The host's `length` is then only the most that theirs may come to be."""
        batch = cls((0,) * len(bounds), non_pad_mask.shape[1], bounds.device, non_pad_mask, fast=True)
        batch.bounds = bounds
        return batch

    @cached_property
    def is_padded(self) -> bool:
        return any(self.starts) or self.non_pad_mask is not None

    @cached_property
    def bounds(self) -> Tensor:
        """(rows, 2) int64, on the device: each row's start, and the length."""
        return torch.tensor([(start, self.length) for start in self.starts]).to(self.device, non_blocking=True)

    def padding_mask(self) -> Tensor:
        """(rows, length): whether each token is real."""
        if self.non_pad_mask is not None:
            return self.non_pad_mask
        return torch.arange(self.length, device=self.device) >= self.bounds[:, :1]

    def visible(self, columns: Tensor, tokens: int, window: int | None = None) -> Tensor:
        """Which keys the last `tokens` columns attend to, causally and within a sliding `window`.

        `columns` is (rows or 1, heads or 1, slots), with -1 for a slot that nothing sees. The result is
        (rows, heads or 1, tokens, slots).
        """
        real = self.padding_mask()[:, None].take_along_dim(columns.clamp(0, self.length - 1), 2) & (columns >= 0)
        behind = torch.arange(self.length - tokens, self.length, device=self.device)[:, None] - columns[:, :, None]
        return real[:, :, None] & (behind >= 0) & (behind < (window or self.length))
