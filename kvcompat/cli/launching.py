"""What `run` and `compare` share: options of their own, and then the arguments of `python`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from kvcompat.downstream.releases import store
from kvcompat.downstream.releases.arguments import disabling_option, project_folders
from kvcompat.downstream.releases.companions import companions_of
from kvcompat.downstream.releases.launch import environment
from kvcompat.downstream.releases.requirement import required_release
from kvcompat.downstream.releases.versions import Wanted, parse_companion, parse_release
from kvcompat.downstream.source.report import printable

PYTHON_USAGE = "[PYTHON_OPTION ...] (SCRIPT | -m MODULE | -c CODE) [ARG ...]"


def leading_options(parser: argparse.ArgumentParser, usage: str) -> argparse.ArgumentParser:
    """A parser for the options that come first. From the first other word on, all belongs to Python or the script."""
    options = argparse.ArgumentParser(parser.prog, f"%(prog)s {usage} {PYTHON_USAGE}", parser.description)
    options.add_argument(
        "--with",
        action="append",
        default=[],
        dest="companions",
        metavar="NAME==VERSION",
        help="use this version of another package with the release, such as peft==0.10.0",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.prefix_chars = "\0"
    parser.set_defaults(options=options)
    return options


def parse(args: argparse.Namespace, flags: Sequence[str] = ()) -> argparse.Namespace:
    """The leading options, of which only `flags` take no value, with the other words as `python`."""
    words, end = args.words, 0
    while end < len(words) and (words[end] == "-h" or (words[end].startswith("--") and words[end] != "--")):
        end += 1 if "=" in words[end] or words[end] in (*flags, "-h", "--help") else 2
    parsed: argparse.Namespace = args.options.parse_args(words[:end])
    parsed.python = words[end + (words[end : end + 1] == ["--"]) :]
    if not parsed.python:
        args.options.error("name a script, or a module after -m")
    if option := disabling_option(parsed.python):
        remedy = "drop it, or call kvcompat.install() or kvcompat.pin() in the script"
        args.options.error(f"{option} makes Python skip the shims and the release; {remedy}")
    parsed.companions = [parse_companion(each) for each in parsed.companions]
    return parsed


def wanted_release(name: str, python: Sequence[str]) -> Wanted:
    if name == "pinned":
        required = required_release(project_folders(python))
        print(printable(f"kvcompat: {required}"), file=sys.stderr)
        name = required.release
    return parse_release(name)


def prepared(wanted: Wanted, companions: Sequence[Wanted]) -> tuple[str, dict[str, str]]:
    """The version, and the environment that selects it."""
    release = store.get(wanted)
    return release.version, environment(release, companions_of(release, companions))


@cache
def _start_of_input() -> int:
    return os.lseek(0, 0, os.SEEK_CUR)


def call(python: Sequence[str], variables: dict[str, str], **streams: Any) -> int:
    """One of several runs. Each reads the same from a file on standard input."""
    with suppress(OSError):
        os.lseek(0, _start_of_input(), os.SEEK_SET)
    return subprocess.call([sys.executable, *python], env=variables, **streams)
