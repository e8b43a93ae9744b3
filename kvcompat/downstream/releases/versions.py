"""What a user calls a release, parsed. Only the parsed form ever reaches a command or a file name."""

import re
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kvcompat.errors import CacheError

OLDEST = Version("4.30")
_VERSION = r"v?(\d{1,4}\.\d{1,4})(\.\d{1,4}(?:(?:a|b|rc|\.post)\d{1,4})?)?"
_COMPANION = re.compile(rf"([a-z][\w-]{{0,60}})\s*==\s*{_VERSION}", re.ASCII | re.IGNORECASE)


class Wanted(NamedTuple):
    """The newest version of a distribution that `versions` allows."""

    name: str
    versions: SpecifierSet

    def __str__(self) -> str:
        return f"{self.name}{self.versions}"

    @property
    def is_exact(self) -> bool:
        return any(clause.operator == "==" and not clause.version.endswith("*") for clause in self.versions)


def parse_release(text: str) -> Wanted:
    """`4.37.2`; `4.37`, for its last patch; or `latest`."""
    if text == "latest":
        return Wanted("transformers", SpecifierSet())
    match = re.fullmatch(_VERSION, text, re.ASCII) if isinstance(text, str) else None
    if match is None:
        raise CacheError(
            f"{text!r:.80} is not a transformers release; write a string like '4.37.2', '4.37' or 'latest'"
        )
    if Version(match[1]) < OLDEST:
        raise CacheError(f"kvcompat runs transformers from {OLDEST} on, and {text} is older; try {OLDEST}")
    return Wanted("transformers", _versions(*match.groups()))


def parse_companion(text: str) -> Wanted:
    """A package that has to fit the release, such as `peft==0.10.0`."""
    match = _COMPANION.fullmatch(text)
    if match is None:
        raise CacheError(f"{text!r:.80} is not a package with its version; write it like peft==0.10.0")
    name = match[1].lower().replace("-", "_")
    if name in ("transformers", "torch"):
        raise CacheError(f"the version of {name} cannot be chosen here; name packages such as peft or accelerate")
    return Wanted(name, _versions(match[2], match[3]))


def _versions(minor: str, patch: str | None) -> SpecifierSet:
    return SpecifierSet(f"=={Version(minor + patch)}" if patch else f"=={Version(minor)}.*")
