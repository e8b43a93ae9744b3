"""Finds the files to work on."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from kvcompat.errors import CacheError

MANIFEST = re.compile(
    r"pyproject\.toml|setup\.cfg|tox\.ini|pipfile|.*(environment|conda).*\.ya?ml|.*(requirements|constraints).*\.(txt|in)"
)
MANIFEST_SUFFIXES = {".txt", ".in", ".toml", ".cfg", ".ini", ".yml", ".yaml"}
PYTHON_SUFFIXES = {".py", ".pyw"}
SKIPPED_FOLDERS = {".git", ".hg", ".tox", ".nox", ".eggs", "__pycache__", "node_modules", "site-packages"}
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in MANIFEST_SUFFIXES or path.name == "Pipfile"


def lists_requirements(path: Path) -> bool:
    in_requirements = path.parent.name == "requirements" and path.suffix.lower() in (".txt", ".in")
    return in_requirements or bool(MANIFEST.fullmatch(path.name.lower()))


def _is_wanted(path: Path) -> bool:
    return path.suffix.lower() in PYTHON_SUFFIXES or lists_requirements(path)


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # A hook's GIT_DIR would name another repository, and a repository's fsmonitor setting would run its command.
    environment = {
        key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    advice = "name the files instead of the folder"
    try:
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    except OSError as error:
        raise CacheError(f"cannot run git to learn what {folder} ignores ({error.strerror}); {advice}") from error
    if result.returncode > 1:
        raise CacheError(f"git cannot say what {folder} ignores ({os.fsdecode(result.stderr).strip()}); {advice}")
    return result


def _ignored_by_git(folder: Path) -> set[Path]:
    """Nothing if git ignores the folder itself, since the user asked for it by name."""
    if not (folder / ".git").exists() and _git(folder, "check-ignore", "-q", ".").returncode == 0:
        return set()
    listing = _git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory").stdout
    return {folder / os.fsdecode(name) for name in listing.split(b"\0") if name}


def is_checkout(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git" / "HEAD")


def _refuse(error: OSError) -> None:
    raise CacheError(f"cannot list {error.filename}: {error.strerror}; leave it out with --exclude")


def _is_excluded(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch(path.as_posix(), form) for pattern in patterns for form in (pattern, f"*/{pattern}"))


def _walk(root: Path, exclude: Sequence[str]) -> Iterator[Path]:
    ignored = _ignored_by_git(root) if any(map(is_checkout, root.resolve().parents)) else set()
    for name, folders, files in os.walk(root, onerror=_refuse):
        folder = Path(name)
        if is_checkout(folder):
            ignored |= _ignored_by_git(folder)
        folders[:] = [
            child.name
            for child in (folder / child for child in sorted(folders))
            if child.name not in SKIPPED_FOLDERS and child not in ignored and not _is_excluded(child, exclude)
            if not any(os.path.exists(child / mark) for mark in ENVIRONMENT_MARKS)
        ]
        paths = (folder / file for file in sorted(files))
        yield from (path for path in paths if _is_wanted(path) and path not in ignored and os.path.isfile(path))


def _expand(path: Path, exclude: Sequence[str]) -> Iterator[Path]:
    if os.path.isdir(path):
        yield from _walk(path, exclude)
    elif not os.path.isfile(path):
        raise CacheError(f"{path} is not a file or a folder" if os.path.exists(path) else f"{path} does not exist")
    elif path.suffix.lower() in (*PYTHON_SUFFIXES, ".pyi", "") or is_manifest(path):
        yield path
    else:
        raise CacheError(f"{path} is neither Python source nor a list of requirements")


def find_files(paths: Sequence[Path], exclude: Sequence[str] = ()) -> list[Path]:
    """Each file once, under its real name if it was also found through a link, soft or hard."""
    patterns = [Path(pattern).as_posix() for pattern in exclude]
    found: dict[object, Path] = {}
    for path in paths:
        for file in _expand(path, patterns):
            status = file.stat()
            identity = status.st_dev, status.st_ino or file.resolve()  # some file systems have no inodes
            if not _is_excluded(file, patterns) and found.setdefault(identity, file).is_symlink():
                found[identity] = file
    return list(found.values())
