"""The `kvcompat` command. A subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from kvcompat.errors import CacheError

COMMANDS = {
    "verify": "compare a cache with the uncached forward",
    "bench": "time the caches against transformers' own, or measure what compression costs in recall",
    "scan": "list the code that breaks on newer transformers",
    "fix": "rewrite code so that it runs on every release",
    "run": "run a script or module with the old transformers API restored, or on another release",
    "compare": "check that a script gives the same results on its old release and on the installed one",
    "releases": "list, fetch and remove other releases of transformers",
    "shims": "list what install() and run restore, with the releases that need it",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. The status is 0 for success, 1 for a failed check or a finding, and 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="kvcompat", description="Key-value caches for every transformers release.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            import_module(f"kvcompat.cli.{name}").add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        return int(import_module(f"kvcompat.cli.{args.command}").run(args))
    except CacheError as error:
        print(f"kvcompat {args.command}: {error}", file=sys.stderr)
        return 2
