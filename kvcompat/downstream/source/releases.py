"""Ranges of transformers releases, counted in minor versions."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from kvcompat.errors import CacheError

Release = tuple[int, int]
OLDEST: Release = (4, 36)


def minor(version: str) -> Release:
    parsed = Version(version)
    return parsed.major, parsed.minor


def label(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def preceding(release: Release) -> Release:
    return (4, 57) if release == (5, 0) else (release[0], release[1] - 1)


def parse_target(text: str) -> Release:
    try:
        release = minor(text)
    except InvalidVersion:
        raise CacheError(f"{text!r} is not a transformers release; write it like 4.57 or 5.27.1") from None
    if release < OLDEST:
        raise CacheError(f"the rules start at transformers {label(OLDEST)}, and {text} is older; name a newer release")
    return release


@dataclass(frozen=True)
class Releases:
    """The releases on which something breaks: each edge switches between working and broken, starting from working."""

    edges: tuple[Release, ...]

    def __contains__(self, release: Release) -> bool:
        return sum(edge <= release for edge in self.edges) % 2 == 1

    def ranges(self) -> list[tuple[str, str | None]]:
        """Pairs of the first broken release and the first that works again, if there is one."""
        labels = [label(edge) for edge in self.edges]
        return list(zip(labels[::2], [*labels[1::2], None], strict=False))

    def __str__(self) -> str:
        return " and ".join(f"from {start}" + (f" until {end}" if end else "") for start, end in self.ranges())


def since(*edges: str) -> Releases:
    """`since("5.0")` is broken from 5.0 on. `since("5.0", "5.5")` works again from 5.5."""
    return Releases(tuple(map(minor, edges)))
