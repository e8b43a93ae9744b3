"""What the figures were measured on."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import torch

from kvcompat.adapters import release

_PEAK_RESET = Path("/proc/self/clear_refs")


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


class PeakMemory:
    """The most memory in use beyond what was when this was made: torch's on CUDA, and the process's on Linux."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._can_reset = device.type == "cpu" and platform.libc_ver()[0] == "glibc" and os.access(_PEAK_RESET, os.W_OK)
        self.forget_peak()
        self._before = self._most()

    def forget_peak(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        elif self._can_reset:
            ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would be used again, unseen
            _PEAK_RESET.write_text("5")

    def _most(self) -> int | None:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()) if self._can_reset else None
        return int(found[1]) * 1024 if found else None

    def peak(self) -> int | None:
        """In bytes; None if the system does not say."""
        most = self._most()
        return None if most is None or self._before is None else max(most - self._before, 0)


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
