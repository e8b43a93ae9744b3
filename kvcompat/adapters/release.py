"""Which release of transformers is installed."""

import transformers
from packaging.version import Version

from kvcompat.errors import CacheError

FLOOR = "4.36"
FULL_FLOOR = "4.48"
INSTALLED: str = transformers.__version__


def _minor(version: str) -> tuple[int, ...]:
    """A dev build or a release candidate counts as the release that it leads to."""
    return (*Version(version).release, 0)[:2]


def within(since: str | None = None, before: str | None = None, *, version: str = INSTALLED) -> bool:
    """Whether the release is `since` or newer, and older than `before`. Only major and minor numbers count."""
    return (since is None or _minor(version) >= _minor(since)) and (before is None or _minor(version) < _minor(before))


def require(feature: str, floor: str = FULL_FLOOR, *, version: str = INSTALLED) -> None:
    if not within(floor, version=version):
        raise CacheError(f"{feature} needs transformers {floor} or newer, but {version} is installed; upgrade it")


require("kvcompat", FLOOR)
FULL = within(FULL_FLOOR)
