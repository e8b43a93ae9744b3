"""What the arguments of `python` say."""

import re
from collections.abc import Sequence
from pathlib import Path


def _split(arguments: Sequence[str]) -> tuple[list[str], str | None]:
    """The interpreter's own options, and the script if there is one."""
    options: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-") or argument in ("-", "--"):
            return options, next(remaining, None) if argument == "--" else argument
        options.append(argument)
        if re.match(r"-[^-WX]*[cm]", argument):
            break
        if re.fullmatch(r"-[^-WX]*[WX]", argument):
            next(remaining, None)
    return options, None


def disabling_option(arguments: Sequence[str]) -> str | None:
    """An option that keeps the interpreter from reading PYTHONPATH, or from running the start-up file."""
    return next((option for option in _split(arguments)[0] if re.match(r"-[^-cmWX]*[EIS]", option)), None)


def project_folders(arguments: Sequence[str]) -> list[Path]:
    """Where to look for the program's requirements."""
    script = _split(arguments)[1]
    return [*([Path(script)] if script else []), Path()]
