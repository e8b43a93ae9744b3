"""Runs the rules over one file."""

import ast
from collections.abc import Iterator
from pathlib import Path

from kvcompat.downstream.source import text
from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.files import is_manifest
from kvcompat.downstream.source.findings import Finding
from kvcompat.downstream.source.guards import Guards
from kvcompat.downstream.source.module import Module
from kvcompat.downstream.source.pins import pins_in_manifest
from kvcompat.downstream.source.rules import RULES
from kvcompat.downstream.source.rules.cache_attribute import DISTINCTIVE, LISTS
from kvcompat.downstream.source.selection import Selection

# Every rule needs one of these words. A file without them is still parsed, so that a syntax error is reported.
CUES = ("transformers", "Transformers", "kvcompat", "past_k", *DISTINCTIVE, *LISTS)


def _findings(module: Module) -> Iterator[Finding]:
    caches, guards = Caches(module), Guards(module)
    installs = [
        module.start(call) for call in module.nodes(ast.Call) if module.resolve(call.func) == "kvcompat.install"
    ]
    for rule in RULES:
        for found in rule.check(module, caches):
            at = module.start(found.node)
            runs_later = module.scope(found.node) is not module.tree and not isinstance(found.node, ast.alias)
            if found.restored and installs and (runs_later or min(installs) < at):
                continue
            if not guards.cover(found.node):
                yield Finding(
                    at,
                    rule.code,
                    found.message,
                    found.releases,
                    found.remedy,
                    found.edits,
                    found.restored,
                    found.silent,
                )


def _selected(findings: Iterator[Finding], lines: list[str], selection: Selection) -> list[Finding]:
    wanted = (finding for finding in findings if selection.wants(finding, lines))
    return sorted(wanted, key=lambda finding: (finding.at, finding.code))


def scan_source(data: bytes, selection: Selection) -> list[Finding]:
    source = text.decode(data)
    tree = text.parse(source)
    if not any(cue in source for cue in CUES):
        return []
    lines = source.split("\n")
    return _selected(_findings(Module(tree, lines)), lines, selection)


def scan_file(path: Path, selection: Selection) -> list[Finding]:
    data = text.read(path)
    if is_manifest(path):
        lines = text.decode(data).split("\n")
        return _selected(pins_in_manifest(lines), lines, selection)
    return scan_source(data, selection)
