"""Saved caches: a safetensors file with the cache's outline and a checksum in its metadata."""

import json
import os
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvcompat.caches import encoding, format1
from kvcompat.caches.encoding import Tree
from kvcompat.errors import CacheError

FORMAT = 2
MAX_HEADER_BYTES = 16 * 2**20
_ABANDONED_AFTER_SECONDS = 600
_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_DTYPES |= {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"}


def _bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().to("cpu").contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


def _checksum(total: int, tensor: Tensor, data: memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode(), total))


def _unnamed_file(folder: Path, mode: int) -> int | None:
    """A file that vanishes if the process dies, where the system has such files."""
    with suppress(AttributeError, OSError):
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode) if os.path.isdir("/proc/self/fd") else None
    return None


@contextmanager
def replacing(target: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the place of `target`, and its permissions, only once all of it is on the disk."""
    draft, unnamed = target.with_name(f".kvcompat-{secrets.token_hex(8)}.tmp"), _unnamed_file(target.parent, mode)
    if unnamed is None:  # then a killed save leaves its draft, for a later one to remove
        for old in target.parent.glob(f".kvcompat-{'?' * 16}.tmp"):
            with suppress(OSError):
                if time.time() - old.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    old.unlink()
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    mode = target.stat().st_mode & 0o777 if target.exists() else mode
    try:
        with open(os.open(draft, flags, mode) if unnamed is None else unnamed, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:  # a descriptor for the source makes Python follow the link; its value is unused
                os.link(f"/proc/self/fd/{unnamed}", draft, src_dir_fd=unnamed)
        if target.exists():
            draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write(tree: Tree, path: str | os.PathLike[str], mode: int = 0o666) -> None:
    """safetensors' own writer needs a named file and all tensors in host memory at once, so this writes its layout."""
    outline, tensors = encoding.split(tree)
    text, entries, offsets, end = json.dumps(outline, separators=(",", ":")), {}, {}, 0
    for index, tensor in sorted(enumerate(tensors), key=lambda each: -each[1].element_size()):  # which aligns them
        offsets[index] = end, (end := end + tensor.nbytes)
        entries[str(index)] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets[index]}

    def header(checksum: int) -> bytes:
        metadata = {"kvcompat": str(FORMAT), "cache": text, "crc32": f"{checksum:08x}"}
        encoded = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    start, total = len(header(0)), zlib.crc32(text.encode())
    if start > MAX_HEADER_BYTES:
        raise CacheError(f"cannot write {path}: the cache has too many rows and layers for one file; split its batch")
    try:
        with replacing(Path(path).resolve(), mode) as file:
            for index, tensor in enumerate(tensors):
                data = _bytes(tensor)
                total = _checksum(total, tensor, data)
                file.seek(start + offsets[index][0])
                file.write(data)
            file.seek(0)
            file.write(header(total))
    except OSError as error:
        raise CacheError(f"cannot write {path}: {error.strerror or error}") from error


def read(path: str | os.PathLike[str], device: torch.device) -> Tree:
    """The tree of a file of any format, in the current one."""
    try:
        with open(path, "rb") as raw:
            header = int.from_bytes(raw.read(8), "little")
        if header > MAX_HEADER_BYTES:
            raise CacheError(f"it is corrupt or not a saved cache: its header claims {header:,} bytes")
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "kvcompat" not in metadata:
                raise CacheError("it is a safetensors file, but not a cache that kvcompat saved")
            if (version := int(metadata["kvcompat"])) > FORMAT:
                raise CacheError(f"it has the newer format {version}, and we read up to {FORMAT}; upgrade kvcompat")
            # Copies, because the file is mapped into memory, and may be overwritten while the cache lives.
            tensors = [file.get_tensor(str(index)).clone() for index in range(len(file.keys()))]
    except OSError as error:
        raise CacheError(str(error.strerror or error)) from error
    except SafetensorError as error:
        raise CacheError(f"it is truncated, corrupt or not a saved cache ({error})") from error
    total = zlib.crc32(metadata["cache"].encode())
    for tensor in tensors:
        total = _checksum(total, tensor, _bytes(tensor))
    if version < 1 or f"{total:08x}" != metadata["crc32"]:
        raise CacheError("it is corrupt: its checksum does not match")
    tree: Tree = encoding.merge(json.loads(metadata["cache"]), [tensor.to(device) for tensor in tensors], device)
    return format1.migrated(tree) if version == 1 else tree
