"""What one forward pass needs to know of a mask, worked out once for all its layers."""

from typing import Any

import torch
from torch import Tensor

from kvcompat.storage.shared import Shift


def lowest(dtype: torch.dtype) -> float:
    """The bias of a hidden key. It is finite, with room to spare, so that a fully hidden segment merges as 0."""
    return torch.finfo(dtype).min / 4


class Mask:
    """A model's mask, (rows or 1, heads or 1, tokens or 1, columns), boolean or additive.

    Its values are only looked at on the CPU: elsewhere that would make the host wait for the device.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._biases: dict[tuple[int, int, torch.dtype, bool], Tensor | None] = {}
        self.plans: dict[Any, Any] = {}
        """What `padding.parts` has worked out, by the shapes of the call."""
        self._shifted: Mask | None = None

    def bias(self, start: int, stop: int, dtype: torch.dtype, *, finite: bool = True) -> Tensor | None:
        """The additive form of these columns, or None if it is all zeros."""
        key = start, stop, dtype, finite
        if key not in self._biases:
            part = self.tensor[..., start:stop]
            if part.dtype == torch.bool:
                bias = None if part.is_cpu and part.all() else bias_of(part, dtype, finite=finite)
            elif part.is_cpu and not part.requires_grad and not part.any():
                bias = None
            else:
                bias = part.to(dtype).clamp(min=lowest(dtype)) if finite else part.to(dtype)
            self._biases[key] = bias
        return self._biases[key]

    def shifted(self, shift: Shift, columns: int) -> "Mask":
        """The mask in the order of the slots of rows whose padding is stored after their prefix."""
        if self._shifted is None:
            order = shift.columns(columns).to(self.tensor.device)
            self._shifted = Mask(self.tensor[..., :columns].take_along_dim(order[:, None, None], 3))
        return self._shifted


def bias_of(visible: Tensor, dtype: torch.dtype, *, finite: bool = True) -> Tensor:
    hidden = torch.full((), lowest(dtype) if finite else -torch.inf, dtype=dtype, device=visible.device)
    return torch.where(visible, 0.0, hidden)
