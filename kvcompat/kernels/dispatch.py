"""The entry points, which choose the fastest kernel that can take a call."""

import os

import torch
from torch import Tensor

from kvcompat.kernels import fused, torch_backend
from kvcompat.kernels.fused import FEW_TOKENS
from kvcompat.kernels.proof import Backend
from kvcompat.storage.batch import Batch
from kvcompat.storage.span import SegmentedKV
from kvcompat.torch_private import is_traced

BACKENDS = {
    "cpu": Backend("Numba", "kvcompat.kernels.cpu.backend", in_float32=True),
    "cuda": Backend("Triton", "kvcompat.kernels.gpu.backend", in_float32=False, reads_bounds=True),
}
"""The compiled kernel for each kind of device."""


def backend_for(kind: str, fast: bool) -> Backend | None:
    """The compiled kernel that this kind of device may use."""
    wanted = kind in BACKENDS and (kind == "cpu" or fast) and os.environ.get("KVCOMPAT_KERNELS") != "torch"
    return BACKENDS[kind].load() if wanted else None


def attend(
    query: Tensor,
    kv: SegmentedKV,
    batch: Batch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`reference.attend`. The result has the query's dtype, or that of autocast."""
    kind = "cpu" if query.is_cpu else query.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        query = query if query.dtype == torch.float64 else query.to(torch.get_autocast_dtype(kind))
        with torch.autocast(kind, enabled=False):
            return attend(query, kv, batch, scale, window, softcap, sinks)

    call = query, kv, batch, scale, window, softcap, sinks
    if query.shape[2] > FEW_TOKENS or is_traced(query) or type(kv.keys) is not Tensor or type(kv.values) is not Tensor:
        return torch_backend.attend(*call)
    if torch.is_grad_enabled():
        grad = query.requires_grad or kv.keys.requires_grad or kv.values.requires_grad
        for span in kv.spans:
            grad = grad or span.slots.keys.requires_grad or span.slots.values.requires_grad
        if grad or (sinks is not None and sinks.requires_grad):
            return torch_backend.attend(*call)
    if kind not in batch.plans:
        batch.plans[kind] = backend_for(kind, batch.fast)
    backend: Backend | None = batch.plans[kind]  # type: ignore[assignment]
    if backend is None or (kernel := backend.kernel) is None:
        return torch_backend.attend(*call)

    try:
        result = kernel(*call)
    except Exception as error:
        output = torch_backend.attend(*call)  # if this raises too, the fault is the caller's
        backend.drop(f"failed ({error!r})")
        return output
    if result is None:
        return torch_backend.attend(*call)
    output, shape_class = result
    return output if shape_class in backend.proven else backend.prove(output, shape_class, *call)


def attend_masked(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention over dense tensors under any boolean or additive mask. Without one, every query sees every key."""
    if keys.dtype != query.dtype or values.dtype != query.dtype:
        keys, values = keys.to(query.dtype), values.to(query.dtype)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        mask = mask.clamp(min=max(torch.finfo(query.dtype).min, torch.finfo(mask.dtype).min)).to(query.dtype)
    return fused.single(query, keys, values, mask, False, scale).transpose(1, 2).contiguous()
