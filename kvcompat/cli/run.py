"""`kvcompat run`: start Python with the shims or on another release, in that process and in those that it starts."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence

from kvcompat.cli import launching
from kvcompat.downstream.releases.launch import environment
from kvcompat.downstream.releases.versions import Wanted
from kvcompat.errors import CacheError
from kvcompat.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launching.leading_options(parser, "[--release RELEASE[,RELEASE ...]] [--with NAME==VERSION]").add_argument(
        "--release",
        help="run on this release of transformers, without the shims: 4.37.2, 4.37, latest, or pinned for the "
        "repository's own requirement. With several, run on each and print a table",
    )


def run(args: argparse.Namespace) -> int:
    args = launching.parse(args)
    if args.release is None:
        if args.companions:
            raise CacheError("--with needs --release")
        return _become(args.python, environment())
    wanted = [launching.wanted_release(name.strip(), args.python) for name in args.release.split(",")]
    if len(wanted) == 1:
        return _become(args.python, launching.prepared(wanted[0], args.companions)[1])
    return _matrix(args.python, wanted, args.companions)


def _become(python: Sequence[str], variables: dict[str, str]) -> int:
    command = [sys.executable, *python]
    if os.name == "posix":  # the script becomes this process, so signals and the exit status need no relay
        os.execve(sys.executable, command, variables)
    return subprocess.call(command, env=variables)


def _matrix(python: Sequence[str], wanted: Sequence[Wanted], companions: Sequence[Wanted]) -> int:
    rows = []
    for version, variables in dict(launching.prepared(each, companions) for each in wanted).items():
        print(f"kvcompat: running on transformers {version}", file=sys.stderr, flush=True)
        start = time.monotonic()
        status = launching.call(python, variables)
        result = f"failed with status {status}" if status else "passed"
        rows.append({"transformers": version, "result": result, "seconds": f"{time.monotonic() - start:.1f}"})
    print(f"\n{table(rows)}")
    return int(any(row["result"] != "passed" for row in rows))
