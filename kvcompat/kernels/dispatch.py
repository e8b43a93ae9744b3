"""The entry points, which choose the fastest kernel that can take a call."""

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvcompat.kernels.reference import attend

__all__ = ["attend", "attend_masked"]


def attend_masked(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention over dense tensors under any boolean or additive mask. Without one, every query sees every key."""
    return sdpa(query, keys, values, mask, scale=scale, enable_gqa=True).transpose(1, 2).contiguous()
