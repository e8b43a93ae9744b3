"""A compiled kernel proves itself: its first call of each shape class is compared with torch's kernels."""

import importlib
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvcompat.kernels import layout, torch_backend
from kvcompat.storage.batch import Batch
from kvcompat.storage.codec import Packed
from kvcompat.storage.span import SegmentedKV

Kernel = Callable[
    [Tensor, SegmentedKV, Batch, float, int | None, float | None, Tensor | None], tuple[Tensor, object] | None
]
"""Returns the output and the call's shape class, or None to leave the call to torch."""

TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""As a share of the largest output. A fault in a kernel moves outputs by about their own size."""


@dataclass
class Backend:
    """A compiled kernel, which is imported on first use and dropped at its first fault."""

    name: str
    module: str
    in_float32: bool
    """Whether it computes in float32 throughout, and must be compared with torch's kernels in float32."""
    reads_bounds: bool = False
    """Whether it takes the live columns from `Batch.bounds`, so that a graph can replay it as they grow."""
    kernel: Kernel | None = None
    proven: set[object] = field(default_factory=set)
    _loaded: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def load(self) -> "Backend":
        if not self._loaded:
            try:
                self.kernel = importlib.import_module(self.module).attend
            except ImportError:  # it is not installed, or not for this machine
                pass
            except Exception as error:
                self._warn(f"could not be compiled ({error!r})")
            self._loaded = True
        return self

    def drop(self, reason: str) -> None:
        with self._lock:
            kernel, self.kernel = self.kernel, None
        if kernel is not None:
            self._warn(reason)

    def _warn(self, reason: str) -> None:
        fix = "set KVCOMPAT_KERNELS=torch to skip the attempt"
        warnings.warn(f"kvcompat's {self.name} kernel {reason}, so torch's kernels run instead; {fix}", stacklevel=2)

    def prove(
        self,
        output: Tensor,
        shape_class: object,
        query: Tensor,
        kv: SegmentedKV,
        batch: Batch,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """The kernel's `output` if torch's kernels agree with it, and else theirs."""
        columns = torch.arange(batch.length - query.shape[2], batch.length)
        defined = (columns >= torch.tensor(layout.tail_floors(kv, batch))[:, None]).to(query.device)
        if batch.non_pad_mask is not None:
            defined &= batch.non_pad_mask[:, -query.shape[2] :].to(query.device)
        query = query.float() if self.in_float32 else query
        spans = tuple(
            replace(span, slots=replace(span.slots, dtype=query.dtype)) if isinstance(span.slots, Packed) else span
            for span in kv.spans
        )
        plain = torch_backend.attend(query, kv._replace(spans=spans), batch, scale, window, softcap, sinks)
        found, expected = output[defined].float(), plain[defined].float()
        if not expected.numel() or not expected.isfinite().all():  # the inputs prove nothing
            return output
        limit = TOLERANCE[output.dtype] * expected.abs().max() + torch.finfo(output.dtype).tiny
        if (difference := (found - expected).abs().max()) <= limit:
            self.proven.add(shape_class)
            return output
        self.drop(f"differs from torch's by {difference:.2g} for queries of shape {tuple(query.shape)}")
        return plain.to(output.dtype)
