"""`kvcompat releases`: list, fetch and remove the releases that `pin`, `run` and `compare` use."""

import argparse
import json
import os
import sys

from kvcompat.cli.launching import wanted_release
from kvcompat.downstream.releases import store
from kvcompat.downstream.releases.companions import companions_of
from kvcompat.downstream.releases.versions import Wanted, parse_companion
from kvcompat.errors import CacheError
from kvcompat.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "add", "remove"), default="list", help="default: list")
    parser.add_argument(
        "names", nargs="*", metavar="RELEASE", help="4.37.2, 4.37, latest, pinned, or a package such as peft==0.10.0"
    )
    parser.add_argument("--wheels", metavar="FOLDER", help="take the wheels from this folder, and use no index")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> int:
    if bool(args.names) == (args.action == "list"):
        raise CacheError(
            "`list` takes no release, and `add` and `remove` take one or more, as in `releases add 4.37.2`"
        )
    wanted = [parse_companion(name) if "==" in name else wanted_release(name, ()) for name in args.names]
    if args.wheels:
        os.environ["KVCOMPAT_WHEELS"] = args.wheels
    if args.action == "remove":
        for release in dict.fromkeys(release for each in wanted for release in _removable(each)):
            store.remove(release)
            print(f"removed {release.name} {release.version}", file=sys.stderr)
        return 0
    found = [release for each in wanted for release in _add(each)] if wanted else store.fetched()
    rows = [{"package": name, "version": version, "folder": str(folder)} for name, version, folder in found]
    print(json.dumps(rows, indent=2) if args.json else table(rows) if rows else f"no releases in {store.home()}")
    return 0


def _add(wanted: Wanted) -> list[store.Fetched]:
    found = store.get(wanted, refresh=True)
    return [found, *(companions_of(found) if found.name == "transformers" else ())]


def _removable(wanted: Wanted) -> list[store.Fetched]:
    found = store.matching(wanted)
    if not found:
        raise CacheError(f"{wanted} has not been fetched; `kvcompat releases` lists what has")
    return found if wanted.versions else found[-1:]
