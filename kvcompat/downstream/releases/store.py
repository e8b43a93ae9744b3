"""The fetched releases, in the user's cache folder. A folder gets its name once it is whole, and loses it first."""

import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from packaging.version import Version

from kvcompat.downstream.releases.versions import Wanted
from kvcompat.errors import CacheError

LATEST_LASTS = 24 * 3600  # seconds until the index is asked again what "latest" is
_SCRATCH = ".partial-"


class Fetched(NamedTuple):
    name: str
    version: str
    folder: Path


def home() -> Path:
    """Some dependencies are compiled, so each kind of Python has a folder of its own."""
    caches = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("KVCOMPAT_HOME") or Path(caches, "kvcompat")).expanduser().absolute()
    return root / f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}-{sysconfig.get_platform()}"


def fetched() -> list[Fetched]:
    """By name, and the oldest version first."""
    found = []
    for folder in home().glob("[a-z]*-[0-9]*/"):
        name, _, version = folder.name.partition("-")
        if any(folder.glob("*.dist-info")):
            found.append(Fetched(name, version, folder))
    return sorted(found, key=lambda each: (each.name, Version(each.version)))


def matching(wanted: Wanted) -> list[Fetched]:
    return [each for each in fetched() if each.name == wanted.name and wanted.versions.contains(each.version)]


def get(wanted: Wanted, *, refresh: bool = False) -> Fetched:
    """Fetch it, unless that has been done. With `refresh`, ask the index which version a range stands for now."""
    if found := _known(wanted, refresh):
        return found
    try:
        with _scratch() as scratch:
            return _known(wanted, refresh) or _fetch(wanted, scratch)
    except CacheError as error:
        if refresh or not matching(wanted):
            advice = "Check the version and the network, or set KVCOMPAT_WHEELS to a folder of wheels."
            raise CacheError(f"cannot fetch {wanted}; {error}\n{advice}") from None
    found = matching(wanted)[-1]
    print(f"kvcompat: cannot look for a newer {wanted}; using {found.version}", file=sys.stderr)
    return found


def remove(release: Fetched) -> None:
    with _scratch() as scratch:
        release.folder.rename(scratch / "removed")


def _record(wanted: Wanted) -> Path:
    """The file that holds the version which the index gave for a range."""
    return home() / ".resolved" / quote(str(wanted), safe="")


def _known(wanted: Wanted, refresh: bool) -> Fetched | None:
    candidates, record = matching(wanted), _record(wanted)
    if wanted.is_exact:
        return next(iter(candidates), None)
    if refresh or not record.exists() or (not wanted.versions and time.time() - record.stat().st_mtime > LATEST_LASTS):
        return None
    version = record.read_text(encoding="utf-8")
    return next((each for each in candidates if each.version == version), None)


def _fetch(wanted: Wanted, scratch: Path) -> Fetched:
    from kvcompat.downstream.releases import downloads  # which `pin` need not wait for once it has the release

    print(f"kvcompat: fetching {wanted} into {home()} ...", file=sys.stderr, flush=True)
    draft = scratch / "draft"
    version = str(Version(downloads.download(wanted, draft)))
    found = Fetched(wanted.name, version, home() / f"{wanted.name}-{version}")
    if found not in fetched():
        if wanted.name == "transformers":
            downloads.add_dependencies(draft)
        draft.rename(found.folder)
    if not wanted.is_exact:
        (scratch / "record").write_text(version, encoding="utf-8")
        _record(wanted).parent.mkdir(exist_ok=True)
        (scratch / "record").replace(_record(wanted))
    print(f"kvcompat: {wanted.name} {version} is ready", file=sys.stderr, flush=True)
    return found


@contextmanager
def _scratch() -> Iterator[Path]:
    """An empty folder beside the releases, and the sole right to change them."""
    from filelock import FileLock

    try:
        home().mkdir(parents=True, exist_ok=True)
        with FileLock(home() / ".lock"):
            # The name is new each time, since the installer of a killed process may still be writing.
            scratch = home() / f"{_SCRATCH}{os.urandom(6).hex()}"
            scratch.mkdir()
            try:
                yield scratch
            finally:
                for leftover in home().glob(f"{_SCRATCH}*"):
                    shutil.rmtree(leftover, ignore_errors=True)
    except OSError as error:
        raise CacheError(f"cannot write to {home()} ({error.strerror}); set KVCOMPAT_HOME to another folder") from None
