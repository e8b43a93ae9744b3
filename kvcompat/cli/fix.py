"""`kvcompat fix`: rewrite what can be rewritten with certainty, and list the rest."""

import argparse
import sys
from functools import partial

from kvcompat.downstream.source.batch import each_file
from kvcompat.downstream.source.files import find_files
from kvcompat.downstream.source.fixer import fix_file
from kvcompat.downstream.source.options import add_shared_arguments, selection_from
from kvcompat.downstream.source.pinner import files_to_pin, pin_file
from kvcompat.downstream.source.report import count, diff, finding_line, printable
from kvcompat.downstream.source.writing import replace
from kvcompat.errors import CacheError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument("--diff", action="store_true", help="print the changes as a patch, and write nothing")
    parser.add_argument("--check", action="store_true", help="name the files that would change, and write nothing")
    parser.add_argument(
        "--pin", action="store_true", help="rewrite no use, and give each package its own release with kvcompat.pin"
    )
    parser.add_argument("--release", help="the release for --pin; by default the repository's own requirement")


def run(args: argparse.Namespace) -> int:
    if args.release and not args.pin:
        raise CacheError("--release needs --pin")
    if args.pin:
        job = partial(pin_file, release=None if args.release == "pinned" else args.release)
        paths = files_to_pin(args.paths, args.exclude)
    else:
        job = partial(fix_file, selection=selection_from(args))
        paths = find_files(args.paths, args.exclude)
    writes = not (args.diff or args.check)
    verb = "fixed" if writes else "would fix"
    changed = left = refused = 0
    for path, result in each_file(job, paths):
        try:
            if isinstance(result, CacheError):
                raise result
            if result.change and writes:
                replace(path, *result.change, follow_link=path in args.paths)
        except CacheError as error:
            refused += 1
            print(printable(f"{path}: {error}"), file=sys.stderr)
            continue
        if result.change:
            changed += 1
            print(printable(f"{verb} {path}"), file=sys.stderr)
            if args.diff:
                sys.stdout.buffer.write(diff(path, *result.change))
                sys.stdout.buffer.flush()
        left += len(result.left)
        for finding in result.left:
            print(finding_line(path, finding), file=sys.stderr if args.diff else sys.stdout)
    summary = f"{verb} {changed} of {count(len(paths), 'file')}, {count(left, 'finding')} left"
    print(summary + (f", {count(refused, 'file')} refused" if refused else ""), file=sys.stderr)
    return 2 if refused else 1 if changed else 0
