"""The command-line options that `scan` and `fix` share."""

import argparse
from pathlib import Path

from kvcompat.downstream.source.releases import parse_target
from kvcompat.downstream.source.selection import ALL_CODES, Selection, parse_codes


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a file, or a folder to search")
    parser.add_argument("--target", metavar="RELEASE", help="only what breaks on this release of transformers")
    parser.add_argument("--only", action="append", metavar="RULES", help="only these rules: codes or names, by commas")
    parser.add_argument("--skip", action="append", default=[], metavar="RULES", help="not these rules")
    parser.add_argument("--exclude", action="append", default=[], metavar="GLOB", help="leave out matching paths")
    parser.add_argument(
        "--installed",
        action="store_true",
        help="the program calls kvcompat.install() as it starts, or runs under `kvcompat run`",
    )


def selection_from(args: argparse.Namespace) -> Selection:
    codes = (parse_codes(args.only) if args.only else ALL_CODES) - parse_codes(args.skip)
    return Selection(codes, None if args.target is None else parse_target(args.target), args.installed)
