"""Read the arguments that transformers and users give a cache, in the meaning of every release."""

from typing import Any

import torch
from torch import Tensor

from kvcompat.adapters import upstream
from kvcompat.errors import CacheError
from kvcompat.storage.tensors import Rows


def whole_number(value: Any, name: str, least: int | None = None) -> int:
    fractional = torch.is_tensor(value) and value.is_floating_point()
    if isinstance(value, bool) or not hasattr(value, "__index__") or fractional:
        raise CacheError(f"{name} must be a whole number, not {value!r}")
    if least is not None and value < least:
        raise CacheError(f"{name} must be at least {least}, not {value}")
    return int(value)


def query_length(query: int | Tensor) -> int:
    """Up to 5.3 `get_mask_sizes` gets the tokens' positions, and later their number."""
    return query.shape[0] if isinstance(query, Tensor) and query.ndim else query  # type: ignore[return-value]


def crop_length(amount: object, seen: int) -> int:
    """The length that `crop(amount)` leaves."""
    number = whole_number(amount, "the argument of crop")
    if number == 0:
        return 0 if upstream.ZERO_CROP_EMPTIES else seen
    return number if number > 0 else max(seen + number, 0)


def chosen_rows(indices: Any, rows: int) -> Rows:
    """Indices, a boolean mask or a slice, checked against a batch of `rows`."""
    on_host = indices.cpu() if isinstance(indices, Tensor) else list(indices) if type(indices) is tuple else indices
    try:
        picks = torch.arange(rows, device="cpu")[on_host]
    except (IndexError, TypeError, RuntimeError) as error:
        raise CacheError(f"these indices do not fit the cache's batch of {rows} rows: {error}") from None
    if picks.ndim != 1 or not len(picks):
        raise CacheError("rows are chosen by a one-dimensional list of at least one index; to drop all, use reset()")
    on_device = isinstance(indices, Tensor) and indices.is_cuda
    return Rows(picks.tolist(), picks.to(indices.device) if on_device else picks)


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.ones(1, device=device).add_(1).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise CacheError(f"cannot use device {device!r}: {str(error).splitlines()[0]}") from error
