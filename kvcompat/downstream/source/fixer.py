"""Works out a file's fixed content: the rules' own edits first, then `install()` for whatever still needs it."""

from pathlib import Path
from typing import NamedTuple

from kvcompat.downstream.source import text
from kvcompat.downstream.source.files import is_manifest
from kvcompat.downstream.source.findings import Edit, Finding
from kvcompat.downstream.source.scanner import scan_file, scan_source
from kvcompat.downstream.source.selection import Selection
from kvcompat.errors import CacheError


class Fixed(NamedTuple):
    change: tuple[bytes, bytes] | None  # the content before and after
    left: list[Finding]  # with their positions in the fixed content


def _edits(findings: list[Finding]) -> set[Edit]:
    groups = {id(finding.edits): finding.edits for finding in findings}  # the cache findings all share one group
    return {edit for group in groups.values() for edit in group}


def _rewrite(data: bytes, findings: list[Finding], selection: Selection) -> tuple[bytes, list[Finding]]:
    # libcst takes longer to import than a small project takes to scan, and most runs of a hook change nothing.
    from kvcompat.downstream.source.rewrite import add_install, apply_edits

    # One edit can uncover another: a cache class moved to its home module can then move to kvcompat.
    while edits := _edits(findings):
        if (edited := apply_edits(data, edits)) == data:
            break
        data, findings = edited, scan_source(edited, selection)
    if needs := [finding.at for finding in findings if finding.restored]:
        installed = add_install(data, min(needs))
        left = scan_source(installed, selection)
        if sum(finding.restored for finding in left) < len(needs):
            return installed, left
    return data, findings


def fix_source(data: bytes, selection: Selection) -> Fixed:
    findings = scan_source(data, selection)
    if not any(finding.edits or finding.restored for finding in findings):
        return Fixed(None, findings)
    try:
        fixed, left = _rewrite(data, findings, selection)
    except RecursionError:
        raise CacheError("it is nested too deeply to rewrite; mend by hand what `kvcompat scan` lists") from None
    return Fixed(None if fixed == data else (data, fixed), left)


def fix_file(path: Path, selection: Selection) -> Fixed:
    return Fixed(None, scan_file(path, selection)) if is_manifest(path) else fix_source(text.read(path), selection)
