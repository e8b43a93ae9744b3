"""The shape of a rule. Each module of this package holds one, as `RULE`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.findings import Edit
from kvcompat.downstream.source.module import Located, Module
from kvcompat.downstream.source.releases import Releases

INSTALL = "call kvcompat.install() first"


@dataclass(frozen=True)
class Break:
    """A use that breaks. The scanner drops it if the code around it is guarded, and makes a `Finding` otherwise."""

    node: Located
    message: str
    releases: Releases
    remedy: str
    edits: tuple[Edit, ...] = ()
    restored: bool = False
    silent: bool = False


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    check: Callable[[Module, Caches], Iterable[Break]]


def cache_break(node: Located, message: str, releases: Releases, caches: Caches, *, silent: bool = False) -> Break:
    """A use of the old cache API, which kvcompat's caches have, and transformers' own have after `install()`."""
    remedy = f"use kvcompat's cache classes; for a cache that transformers made, {INSTALL}"
    return Break(node, message, releases, remedy, caches.moves, restored=True, silent=silent)
