"""The release that a repository asks for: what `--release pinned` stands for."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from kvcompat.downstream.releases.versions import OLDEST
from kvcompat.downstream.source import text
from kvcompat.downstream.source.files import is_checkout, lists_requirements
from kvcompat.downstream.source.pins import first_excluded, requirements_in, split_clauses
from kvcompat.downstream.source.releases import label, preceding
from kvcompat.errors import CacheError

_LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock")
_LOCKED = re.compile(r'^name = "transformers"\nversion = "(\d[\w.]{0,40})"', re.MULTILINE)


class Required(NamedTuple):
    release: str  # as `parse_release` takes it
    clauses: str
    file: Path

    @property
    def is_capped(self) -> bool:
        """Whether the requirement shuts out a later release of 4.x or 5.x, and so tells when the code was written."""
        return any((end := first_excluded(*clause)) and end[1] for clause in split_clauses(self.clauses))

    def __str__(self) -> str:
        return f"{self.file} asks for transformers{self.clauses}"


def required_release(starts: Sequence[Path]) -> Required:
    """From the nearest folder that has a requirement: a start, or one above it within the same checkout."""
    for folder in dict.fromkeys(folder for start in starts for folder in _upwards(start.resolve())):
        if found := [each for file in _files(folder) for each in _read(file)]:
            exact = [each for each in found if re.match(r"=+\s*\d[^,]*$|\d", each.clauses)] or found
            best = max(exact, key=lambda each: len(each.release))
            for other in exact:
                if not f"{best.release}.".startswith(f"{other.release}."):
                    raise CacheError(f"{best}, but {other}; choose, as in --release {best.release}")
            return best
    raise CacheError(
        f"found no requirement that gives a version of transformers in {starts[0].resolve()} or above; "
        "name the release, as in --release 4.37.2"
    )


@cache
def requirement_of(file: str) -> Required | None:
    """That of the repository which holds this source file; None if it has none that is clear."""
    try:
        return required_release([Path(file).parent])
    except CacheError:
        return None


def _upwards(start: Path) -> Iterator[Path]:
    for folder in filter(Path.is_dir, (start, *start.parents)):
        if folder == Path.home() and folder not in (start, start.parent):
            return
        yield folder
        if is_checkout(folder):
            return


def _files(folder: Path) -> list[Path]:
    paths = sorted([*folder.glob("*"), *folder.glob("requirements/*")])
    named = (path for path in paths if lists_requirements(path) or path.name in ("setup.py", *_LOCK_FILES))
    return [path for path in named if path.name != "tox.ini" and path.is_file()]  # tox lists the releases to test


def _read(file: Path) -> Iterator[Required]:
    try:
        content = text.decode(text.read(file))
    except CacheError as error:
        raise CacheError(f"{file}: {error}") from None
    if file.name in _LOCK_FILES:
        listed = [f"=={version}" for version in _LOCKED.findall(content)]
    else:
        listed = [clauses for _, clauses in requirements_in(content.split("\n"))]
    for clauses in listed:
        if release := _written_for(split_clauses(clauses)):
            yield Required(release, f"=={clauses}" if clauses[0].isdigit() else clauses, file)


def _written_for(clauses: list[tuple[str, str]]) -> str | None:
    """The newest release that an upper bound allows. Without one, the authors knew only the release at the lower bound.

    A bound such as `<5` is a precaution, and says less than the lower bound does.
    """
    upper, lower, precautions = [], [], []
    for operator, spelled in clauses:
        try:
            version = Version(spelled.removesuffix(".*"))
        except InvalidVersion:
            continue
        minor, end = label((version.major, version.minor)), first_excluded(operator, spelled)
        if operator in (">", ">=", "^", "~=") and version >= OLDEST:
            lower.append(minor)
        if end is None:
            continue
        if end[1] == 0:
            precautions += [label(preceding(end))] if end == (5, 0) else []
        elif operator == "<" and version.micro:
            upper.append(f"{minor}.{version.micro - 1}")
        elif operator in ("=", "==", "===", "<=") and len(version.release) > 2 and not version.is_devrelease:
            upper.append(version.public)
        else:
            upper.append(label(preceding(end)))
    return min(upper, key=Version) if upper else max(lower or precautions, key=Version, default=None)
