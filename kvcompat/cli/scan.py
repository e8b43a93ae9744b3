"""`kvcompat scan`: list the uses of transformers that break on a newer release."""

import argparse
import json
import sys
from functools import partial

from kvcompat.downstream.source.batch import each_file
from kvcompat.downstream.source.files import find_files
from kvcompat.downstream.source.options import add_shared_arguments, selection_from
from kvcompat.downstream.source.report import count, finding_line, finding_record, printable
from kvcompat.downstream.source.scanner import scan_file
from kvcompat.errors import CacheError

BLIND_SPOTS = (
    "scan reads one file at a time, for caches, generate and removed imports. It cannot see a cache that is passed "
    "between functions, the arguments of tokenizers, Trainer and from_pretrained, private methods, or changed results. "
    "To check those, run: kvcompat compare --release pinned SCRIPT"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    job = partial(scan_file, selection=selection_from(args))
    paths = find_files(args.paths, args.exclude)
    findings, errors = [], []
    for path, result in each_file(job, paths):
        if isinstance(result, CacheError):
            errors.append({"file": str(path), "message": str(result)})
            print(printable(f"{path}: {result}"), file=sys.stderr)
        else:
            findings += [(path, finding) for finding in result]
    if args.json:
        records = [finding_record(*found) for found in findings]
        print(
            json.dumps(
                {"files": len(paths), "findings": records, "errors": errors, "not_checked": BLIND_SPOTS}, indent=2
            )
        )
    else:
        for found in findings:
            print(finding_line(*found))
        refused = f", {len(errors)} not scanned" if errors else ""
        print(f"{count(len(findings), 'finding')} in {count(len(paths), 'file')}{refused}", file=sys.stderr)
        if not findings:
            print(BLIND_SPOTS, file=sys.stderr)
    return 2 if errors else 1 if findings else 0
