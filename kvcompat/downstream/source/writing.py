"""Replaces a file's content so that an interruption leaves the old content or the new, whole."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from kvcompat.errors import CacheError


def _write(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.truncate()
    file.flush()
    os.fsync(file.fileno())


def _swap(target: Path, before: bytes, after: bytes) -> None:
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name[:100]}.", suffix=".kvcompat")
    temporary, old = Path(name), target.stat()
    try:
        with open(descriptor, "wb") as file:
            _write(file, before if old.st_nlink > 1 else after)
        if target.read_bytes() != before:
            raise CacheError("it changed while it was being fixed; run the command again")
        if old.st_nlink > 1:
            _overwrite(target, before, after)
        else:
            new = temporary.stat()
            if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                os.chown(temporary, old.st_uid, old.st_gid)
            shutil.copystat(target, temporary)  # with the extended attributes, which hold access control lists
            os.utime(temporary)
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _overwrite(target: Path, before: bytes, after: bytes) -> None:
    """A new file would part this name from the others. If the process is killed, the temporary file is the backup."""
    with target.open("r+b", buffering=0) as file:
        try:
            _write(file, after)
            if target.read_bytes() != after:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except BaseException:
            file.seek(0)
            _write(file, before)
            raise


def replace(path: Path, before: bytes, after: bytes, *, follow_link: bool = False) -> None:
    """Keeps the owner, the mode and the extended attributes. Soft and hard links stay links."""
    target = path.resolve()
    if path.is_symlink() and not follow_link:
        raise CacheError(f"it is a link to {target}, outside the files to fix; name it to rewrite that file")
    if not os.access(target, os.W_OK):
        raise CacheError("it is read-only; make it writable, or leave it out with --exclude")
    try:
        _swap(target, before, after)
    except OSError as error:
        raise CacheError(f"cannot write it: {error.strerror}") from error
