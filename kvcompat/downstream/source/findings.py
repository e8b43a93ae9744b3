"""What a rule reports, and the edits that it may ask for. `scan` prints findings; `fix` applies their edits."""

from dataclasses import dataclass
from typing import NamedTuple

from kvcompat.downstream.source.releases import Releases


class Position(NamedTuple):
    """Both count from 1, and the column counts characters."""

    line: int
    column: int


class MoveImport(NamedTuple):
    """Import the name at this position of a `from` import from another module."""

    at: Position
    module: str


class TakeAvailability(NamedTuple):
    """Turn the `_is_package_available` call that ends here into the form that is a bool on every release."""

    end: Position


Edit = MoveImport | TakeAvailability


@dataclass(frozen=True)
class Finding:
    at: Position
    code: str
    message: str
    releases: Releases
    remedy: str
    edits: tuple[Edit, ...] = ()
    restored: bool = False  # `kvcompat.install()` makes this use work as it is
    silent: bool = False  # it can give a wrong result, or a slow one, without an error
