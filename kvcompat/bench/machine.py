"""What the figures were measured on."""

import platform
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import torch

from kvcompat.adapters import release


def clock(device: torch.device) -> float:
    """The time at which the device has finished all that it was given."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
    return time.perf_counter()


def seconds(action: Callable[[], object], device: torch.device) -> float:
    start = clock(device)
    action()
    return clock(device) - start


def bandwidth(device: torch.device) -> float:
    """Bytes a second that a copy moves, reading and writing counted."""
    source = torch.ones(2**26, device=device)
    target = source.clone()
    return 2 * source.nbytes / median(seconds(lambda: target.copy_(source), device) for _ in range(7))


def describe(device: torch.device) -> dict[str, Any]:
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = (fields.get("flags") or fields.get("Features") or "").split()
    try:
        version = metadata.version("kvcompat")
    except metadata.PackageNotFoundError:
        version = "source tree"
    return {
        "processor": f"{fields.get('model name') or platform.processor()} ({torch.backends.cpu.get_cpu_capability()})",
        "bfloat16 instructions": [flag for flag in flags if "bf16" in flag] if flags else "unknown",
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": release.INSTALLED,
        "kvcompat": version,
    }
