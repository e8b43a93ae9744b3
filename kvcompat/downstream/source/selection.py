"""Which findings the user asked for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from kvcompat.downstream.source.findings import Finding
from kvcompat.downstream.source.releases import Release
from kvcompat.downstream.source.rules import RULES
from kvcompat.errors import CacheError

ALL_CODES = frozenset(rule.code for rule in RULES)
IGNORE = re.compile(r"#\s*kvcompat:\s*ignore\b(?:\[([^\]]*)\])?")


def parse_codes(lists: Iterable[str]) -> frozenset[str]:
    """The codes of comma-separated rules, each given by its code or its name."""
    known = {key.lower(): rule.code for rule in RULES for key in (rule.code, rule.name)}
    words = [word.strip() for words in lists for word in words.split(",")]
    for word in words:
        if word.lower() not in known:
            choices = ", ".join(f"{rule.code} ({rule.name})" for rule in RULES)
            raise CacheError(f"there is no rule {word!r}; the rules are {choices}")
    return frozenset(known[word.lower()] for word in words)


@dataclass(frozen=True)
class Selection:
    codes: frozenset[str] = ALL_CODES
    target: Release | None = None
    installed: bool = False  # the program calls `install()` somewhere else, or starts under `kvcompat run`

    def wants(self, finding: Finding, lines: list[str]) -> bool:
        comment = IGNORE.search(lines[finding.at.line - 1])
        return (
            finding.code in self.codes
            and (self.target is None or self.target in finding.releases)
            and not (self.installed and finding.restored)
            and not (comment and (comment[1] is None or finding.code in comment[1].upper()))
        )
