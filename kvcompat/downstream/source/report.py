"""Findings and changes as text, JSON and diffs."""

import difflib
import io
import os
from pathlib import Path

from kvcompat.downstream.source.findings import Finding
from kvcompat.downstream.source.rules import RULES

NAMES = {rule.code: rule.name for rule in RULES}


def printable(text: str) -> str:
    """Control characters and undecodable bytes in a file's name or text must not reach the terminal as they are."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def finding_line(path: Path, finding: Finding) -> str:
    breaks = "breaks silently" if finding.silent else "breaks"
    place = f"{path}:{finding.at.line}:{finding.at.column}"
    return printable(f"{place}: {finding.code} {finding.message} ({breaks} {finding.releases}); {finding.remedy}")


def finding_record(path: Path, finding: Finding) -> dict[str, object]:
    return {
        "file": str(path),
        "line": finding.at.line,
        "column": finding.at.column,
        "code": finding.code,
        "rule": NAMES[finding.code],
        "message": finding.message,
        "releases": [{"from": start, "until": end} for start, end in finding.releases.ranges()],
        "silent": finding.silent,
        "remedy": finding.remedy,
    }


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def diff(path: Path, before: bytes, after: bytes) -> bytes:
    """A patch in the file's own encoding and line ends, so that `patch -p0` applies it."""
    name = os.fsencode(printable(str(path))) + (b"\t" if " " in str(path) else b"")  # the tab ends a name with spaces
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
