"""The decoder rows of `kvcompat bench`."""

from typing import Any, NamedTuple


class Workload(NamedTuple):
    name: str
    title: str
    lengths: tuple[int, ...]
    """Of each prompt, which is padded on the left to the longest."""
    questions: int = 0
    """If any, the one prompt is a context, and each of these rows adds its own question."""
    beams: int = 1
    attached: bool = True
    """If not, the row compares only the two DynamicCaches, and stays out of the mean."""
    cold: bool = False
    """Whether the prompt is computed too. Otherwise every cache starts with its keys and values."""
    slots: int = 0
    """If any, the row compares only the two StaticCaches, each of this length."""
    compression: dict[str, Any] | None = None
    more_calls: int = 1
    """Multiplies the calls of a row that is quick, and so close to stock that noise would decide it."""


_EIGHTH = {"method": "keydiff", "keep": 1 / 8}

WORKLOADS = [
    Workload("drop-in-128", "not attached, 1 row, 128", (128,), attached=False, more_calls=6),
    Workload("drop-in-8000", "not attached, 1 row, 8,000", (8000,), attached=False),
    Workload("short", "1 row, 128", (128,), more_calls=6),
    Workload("medium", "1 row, 2,048", (2048,)),
    Workload("long", "1 row, 8,000", (8000,)),
    Workload("padded", "8 rows, 256 to 2,048", tuple(range(256, 2049, 256))),
    Workload("questions", "16 questions on 4,000", (4000,), questions=16),
    Workload("beams", "4 beams, 4,000", (4000,), beams=4),
    Workload("beams-whole", "4 beams, 4,000, whole generate", (4000,), beams=4, cold=True),
    Workload("static", "static, 8 rows, 128 of 4,096", (128,) * 8, slots=4096),
    Workload("eighth", "8,000, keep 1/8, even", (8000,), compression=_EIGHTH),
    Workload("ragged", "8,000, keep 1/8, ragged", (8000,), compression={**_EIGHTH, "allocation": "shared"}),
    Workload("four-bits", "8,000, keep 1/4, 4 bits", (8000,), compression={**_EIGHTH, "keep": 1 / 4, "bits": 4}),
]

GPU_WORKLOADS = [
    Workload("short", "1 row, 128", (128,)),
    Workload("long", "1 row, 8,000", (8000,)),
    Workload("32000", "1 row, 32,000", (32_000,)),
    Workload("100000", "1 row, 100,000", (100_000,)),
    Workload("padded", "16 rows, 500 to 8,000", tuple(range(500, 8001, 500))),
    Workload("questions", "16 questions on 8,000", (8000,), questions=16),
    Workload("beams", "4 beams, 8,000", (8000,), beams=4),
]
"""The rows of a model with random weights."""
