"""Replaces a file's content so that an interruption leaves the old content or the new, whole."""

import os
import shutil
import tempfile
from pathlib import Path

from kvcompat.errors import CacheError


def _swap(target: Path, before: bytes, after: bytes) -> None:
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=".kvcompat-", suffix=".tmp")
    temporary = Path(name)
    try:
        with open(descriptor, "wb") as file:
            file.write(after)
            file.flush()
            os.fsync(descriptor)
        old, new = target.stat(), temporary.stat()
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(temporary, old.st_uid, old.st_gid)
        shutil.copymode(target, temporary)
        if target.read_bytes() != before:
            raise CacheError("it changed while it was being fixed; run the command again")
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def replace(path: Path, before: bytes, after: bytes, *, follow_link: bool = False) -> None:
    """Keeps the owner and the mode. A link stays a link."""
    target = path.resolve()
    if path.is_symlink() and not follow_link:
        raise CacheError(f"it is a link to {target}, outside the files to fix; name it to rewrite that file")
    if not os.access(target, os.W_OK):
        raise CacheError("it is read-only; make it writable, or leave it out with --exclude")
    try:
        _swap(target, before, after)
    except OSError as error:
        raise CacheError(f"cannot write it: {error.strerror}") from error
