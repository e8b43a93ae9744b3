"""`kvcompat shims`"""

import argparse
import json

from kvcompat.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    from kvcompat.downstream.shims.registry import SHIMS

    rows = [
        {
            "shim": shim.name,
            "from": shim.since,
            "before": shim.before,
            "what old code gets": (shim.apply.__doc__ or "").partition("\n")[0],
        }
        for shim in SHIMS
    ]
    print(json.dumps(rows, indent=2) if args.json else table(rows))
    return 0
