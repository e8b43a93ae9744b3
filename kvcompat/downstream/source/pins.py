"""Upper pins on transformers, in the spellings of pip, Poetry, Pipenv and conda."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from kvcompat.downstream.source.findings import Finding, Position
from kvcompat.downstream.source.releases import Release, Releases

CODE = "KV401"
REMEDY = "mend the other findings, drop the upper bound, and check the result with `kvcompat compare --release OLD`"

_CLAUSE = r"(===?|~=|<=?|>=?|!=|\^|~|=)[ \t]*v?(\d[\w.*+]{0,40})"
_CLAUSES = rf"{_CLAUSE}(?:[ \t]*,[ \t]*{_CLAUSE}){{0,20}}"
_NAME = r"(?<![\w./-])transformers"
REQUIREMENT = re.compile(
    rf"{_NAME}[ \t]*(?:\[[\w, -]{{0,200}}\][ \t]*)?(?:\([ \t]*)?(?P<clauses>{_CLAUSES})", re.IGNORECASE
)
TABLE_ENTRY = re.compile(
    rf"""{_NAME}["']?[ \t]*=[ \t]*(?:\{{[^}}]{{0,200}}?\bversion[ \t]*=[ \t]*)?["'](?P<clauses>[^"']{{1,200}})["']""",
    re.IGNORECASE,
)
COMMENT = re.compile(r"(?:^|\s)#")


class Pin(NamedTuple):
    message: str
    releases: Releases


def first_excluded(operator: str, version: str) -> Release | None:
    """The first minor release whose last patch the clause shuts out from above."""
    try:
        numbers = Version(version.removesuffix(".*")).release
    except InvalidVersion:
        return None
    major, minor = (*numbers, 0)[:2]
    if operator in (">", ">=", "!="):
        return None
    if operator == "<":
        return major, minor
    is_whole_major = len(numbers) == 1 and (version.endswith("*") or operator in ("~", "="))
    if operator == "^" or (operator == "~=" and len(numbers) < 3) or is_whole_major:
        return major + 1, 0
    return major, minor + 1


def split_clauses(clauses: str) -> list[tuple[str, str]]:
    """Each operator with its version."""
    return re.findall(_CLAUSE, f"=={clauses}" if clauses[0].isdigit() else clauses)


def _pin(clauses: str) -> Pin | None:
    limits = [limit for clause in split_clauses(clauses) if (limit := first_excluded(*clause))]
    return Pin(f"the pin {clauses!r} shuts newer transformers out", Releases((min(limits),))) if limits else None


def pin_in_requirement(text: str) -> Pin | None:
    match = REQUIREMENT.match(text)
    return _pin(match["clauses"]) if match else None


def requirements_in(lines: list[str]) -> Iterator[tuple[Position, str]]:
    """The clauses of each requirement on transformers."""
    for number, line in enumerate(lines, 1):
        content = COMMENT.split(line, maxsplit=1)[0]
        for match in (*REQUIREMENT.finditer(content), *TABLE_ENTRY.finditer(content)):
            yield Position(number, match.start() + 1), match["clauses"]


def pins_in_manifest(lines: list[str]) -> Iterator[Finding]:
    for at, clauses in requirements_in(lines):
        if pin := _pin(clauses):
            yield Finding(at, CODE, pin.message, pin.releases, REMEDY)
