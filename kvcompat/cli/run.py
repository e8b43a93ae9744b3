"""`kvcompat run`: start Python with the shims, in that process and in those that it starts."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

_STARTUP = Path(__file__).resolve().parents[1] / "downstream" / "shims" / "startup"
_USAGE = "kvcompat run [PYTHON_OPTION ...] (SCRIPT | -m MODULE | -c CODE) [ARG ...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument("python", nargs=argparse.REMAINDER, metavar="...", help="the arguments of `python`, unchanged")
    parser.prefix_chars = "\0"  # every option belongs to Python or to the script
    parser.set_defaults(parser=parser)


def _disabling_option(arguments: list[str]) -> str | None:
    """An option of the interpreter that keeps it from running the start-up file."""
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-") or argument in ("-", "--"):
            break
        if re.match(r"-[^-cmWX]*[EIS]", argument):
            return argument
        if re.match(r"-[^-WX]*[cm]", argument):
            break
        if re.fullmatch(r"-[^-WX]*[WX]", argument):
            next(remaining, None)
    return None


def run(args: argparse.Namespace) -> int:
    if args.python[:1] in (["-h"], ["--help"]):
        args.parser.print_help()
        return 0
    if not args.python:
        args.parser.error("name a script, or a module after -m")
    if option := _disabling_option(args.python):
        args.parser.error(f"{option} makes Python skip the shims; drop it, or call kvcompat.install() in the script")
    path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    command, environment = [sys.executable, *args.python], {**os.environ, "PYTHONPATH": path}
    if os.name == "posix":  # the script becomes this process, so signals and the exit status need no relay
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)
