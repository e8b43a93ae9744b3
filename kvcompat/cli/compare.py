"""`kvcompat compare`: run a script on its old release and on the installed one, and compare its model calls."""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from kvcompat.cli import launching
from kvcompat.downstream.comparison.differences import Comparison
from kvcompat.downstream.environment_variables import SEED, TRACE
from kvcompat.downstream.releases.launch import environment
from kvcompat.downstream.source.report import count, printable
from kvcompat.errors import CacheError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options = launching.leading_options(parser, "--release RELEASE [OPTION ...]")
    options.add_argument(
        "--release", required=True, help="the old release: 4.37.2, 4.37, or pinned for the repository's own requirement"
    )
    options.add_argument("--seed", type=int, default=0, help="for torch, numpy and random (default: %(default)s)")
    options.add_argument(
        "--tolerance", type=float, help="the difference allowed, as a share of a tensor's largest value"
    )
    options.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    args = launching.parse(args, flags=["--json"])
    if not 0 <= args.seed < 2**32 or not 0 <= (args.tolerance or 0) < math.inf:
        raise CacheError("--seed must be from 0 to 4294967295, and --tolerance a number from 0 on")
    old, old_variables = launching.prepared(launching.wanted_release(args.release, args.python), args.companions)
    new = metadata.version("transformers")
    with tempfile.TemporaryDirectory(prefix="kvcompat-compare-") as scratch:
        before, after = Path(scratch, "old"), Path(scratch, "new")
        if status := _record(args, old, old_variables, before):
            raise CacheError(f"the script fails on transformers {old} with status {status}; nothing was compared")
        if not any(before.iterdir()):
            raise CacheError("the script calls no model of transformers outside kvcompat.pin; nothing was compared")
        status = _record(args, f"{new} with the shims", environment(), after)
        comparison = Comparison(before, after, args.tolerance)
    difference, same = comparison.difference, not status and comparison.difference is None
    if args.json:
        result = {
            "same": same,
            "old": old,
            "new": new,
            "status": status,
            "difference": difference and asdict(difference),
        }
        totals = {"model_calls": comparison.forwards, "generate_calls": comparison.generates, "gap": comparison.gap}
        print(json.dumps(result | totals, indent=2))
        return int(not same)
    calls = f"{count(comparison.forwards, 'model call')} and {count(comparison.generates, 'generate call')}"
    if same:
        print(f"same on transformers {old} and {new}: {calls}, floats within {comparison.gap:.1g}")
    if status:
        print(f"the script fails on transformers {new} with status {status}")
    if difference is not None:
        process = "" if difference.process == "MainProcess" else f" in {difference.process}"
        print(f"different on transformers {old} and {new}, after {calls} that are the same")
        print(printable(f"{difference.file}:{difference.line}: {difference.call}{process}: {difference.message}"))
    return int(not same)


def _record(args: argparse.Namespace, label: str, variables: dict[str, str], folder: Path) -> int:
    print(f"kvcompat: running on transformers {label}", file=sys.stderr, flush=True)
    folder.mkdir()
    settings = {TRACE: str(folder), SEED: str(args.seed), "PYTHONHASHSEED": str(args.seed)}
    return launching.call(args.python, variables | settings, stdout=2)  # standard output is for the verdict
