"""What `verify` returns."""

from dataclasses import asdict, dataclass
from typing import Literal

from kvcompat.tables import table

Status = Literal["pass", "FAIL", "refused", "skip", "note"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    error: float | None = None
    """The largest distance between the cache's logits and the oracle's, relative to their spread."""
    first_bad_step: int | None = None
    """Steps are forward passes, counted from 0."""
    detail: str = ""


@dataclass(frozen=True)
class Report:
    """True if no check failed or was refused. `str(report)` is a table."""

    model: str
    cache: str
    transformers: str
    device: str
    dtype: str
    tolerance: float
    checks: tuple[Check, ...]

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status in ("FAIL", "refused")]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, object]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        rows = [
            {
                "check": check.name,
                "result": check.status,
                "error": None if check.error is None else f"{check.error:.1e}",
                "first bad step": check.first_bad_step,
                "detail": check.detail,
            }
            for check in self.checks
        ]
        title = f"{self.cache} in {self.model}: transformers {self.transformers}, {self.device}, {self.dtype}"
        verdict = "passed" if self.ok else f"FAILED: {', '.join(check.name for check in self.failures)}"
        return f"{title}\n\n{table(rows)}\n\n{verdict} (tolerance {self.tolerance:.0e})"
