"""The names that modules of transformers 4.x had and later releases lack."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvcompat.downstream.source.releases import Releases, since

TABLE = Path(__file__).with_suffix(".txt")
MODULE_ITSELF = "."


class Removal(NamedTuple):
    releases: Releases
    home: str | None  # where the same object can be imported from on every release


@cache
def removals() -> dict[tuple[str, str], Removal]:
    """By module and name. The name `*` stands for the helpers that a star import used to bring."""
    found = {}
    for line in TABLE.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            module, edges, home, *names = line.split()
            removal = Removal(since(*edges.split(",")), None if home == "-" else home)
            found.update({(module, name): removal for name in names})
    return found
