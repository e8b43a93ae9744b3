"""Saved caches: a safetensors file with the cache's outline and a checksum in its metadata."""

import json
import os
import secrets
import zlib
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvcompat.caches import contents, encoding
from kvcompat.errors import CacheError

if TYPE_CHECKING:
    from kvcompat.caches.base import Cache

FORMAT = 1
MAX_HEADER_BYTES = 16 * 2**20
MAX_STATIC_BYTES = 2**38
"""A static cache is saved without its empty slots, so a small file can ask for a large allocation."""


def _checksum(outline: str, tensors: list[Tensor]) -> str:
    total = zlib.crc32(outline.encode())
    for tensor in tensors:
        total = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def save(cache: Any, path: str | os.PathLike[str]) -> None:
    if cache._customised:
        raise CacheError(f"{type(cache).__name__} has an update of its own, which a file cannot hold; use pickle")
    tree, held = encoding.split(contents.state_of(cache))
    tensors = [tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for tensor in held]
    outline = json.dumps(tree, separators=(",", ":"))
    metadata = {"kvcompat": str(FORMAT), "cache": outline, "crc32": _checksum(outline, tensors)}
    target = Path(path).resolve()
    draft = target.with_name(f".kvcompat-{secrets.token_hex(8)}.tmp")
    try:
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        save_file({str(index): tensor for index, tensor in enumerate(tensors)}, draft, metadata)
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise CacheError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        if draft.exists():
            draft.unlink()


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> "Cache":
    """Open a cache that `cache.save` wrote, on any release. Its tensors go to `device`, by default the CPU."""
    for module in ("compressed", "encoder_decoder", "repeat", "rolling", "static"):
        import_module(f"kvcompat.caches.{module}")
    try:
        target = torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise CacheError(f"cannot load {path} to device {device!r}: {error}") from error
    try:
        outline, tensors = _read(Path(path))
        state = encoding.merge(json.loads(outline), [tensor.to(target) for tensor in tensors], target)
        _check_allocation(state)
        return contents.cache_from(state)
    except CacheError as error:
        raise CacheError(f"cannot load {path}: {error}") from error
    except OSError as error:
        raise CacheError(f"cannot load {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise CacheError(f"cannot load {path}: it is truncated, corrupt or not a saved cache ({error})") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CacheError(f"cannot load {path}: its description of the cache is corrupt ({error!r})") from error


def _read(path: Path) -> tuple[str, list[Tensor]]:
    with path.open("rb") as file:
        header = int.from_bytes(file.read(8), "little")
    if header > MAX_HEADER_BYTES:
        raise CacheError(f"it is corrupt or not a saved cache: its header claims {header:,} bytes")
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if "kvcompat" not in metadata:
            raise CacheError("it is a safetensors file, but not a cache that kvcompat saved")
        if int(metadata["kvcompat"]) > FORMAT:
            raise CacheError(
                f"it has the newer format {metadata['kvcompat']}, and we read up to {FORMAT}; upgrade kvcompat"
            )
        # Copies, because the file is mapped into memory, and may be overwritten while the cache lives.
        tensors = [file.get_tensor(str(index)).clone() for index in range(len(file.keys()))]
    if int(metadata["kvcompat"]) < 1 or _checksum(metadata["cache"], tensors) != metadata["crc32"]:
        raise CacheError("it is corrupt: its checksum does not match")
    return metadata["cache"], tensors


def _check_allocation(state: dict[str, Any]) -> None:
    for part in ("self", "cross"):
        if part in state:
            _check_allocation(state[part])
    settings, needed = state.get("settings", {}), 0
    for layer in state["layers"] if "max_cache_len" in settings else ():
        for side in layer["contents"].get("sides", ()):
            slots = (settings["max_batch_size"] or len(side)) * (layer["window"] or settings["max_cache_len"])
            needed += slots * side.shape[1] * side.shape[3] * side.element_size()
    if needed > MAX_STATIC_BYTES:
        raise CacheError(f"it asks for an allocation of {needed:,} bytes, and the limit is {MAX_STATIC_BYTES:,}")
