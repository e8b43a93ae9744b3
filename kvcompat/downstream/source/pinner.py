"""`fix --pin`: one call of `kvcompat.pin` at the top of each package that uses transformers."""

import ast
from collections.abc import Sequence
from pathlib import Path

from kvcompat.downstream.releases.requirement import required_release
from kvcompat.downstream.releases.versions import parse_release
from kvcompat.downstream.source import text
from kvcompat.downstream.source.files import PYTHON_SUFFIXES, find_files
from kvcompat.downstream.source.fixer import Fixed
from kvcompat.downstream.source.module import Module, constant
from kvcompat.errors import CacheError


def files_to_pin(paths: Sequence[Path], exclude: Sequence[str]) -> list[Path]:
    """A file that is named, and in a folder the `__init__.py` of each outermost package that mentions transformers."""
    found = []
    for path in paths:
        sources = [file for file in find_files([path], exclude) if file.suffix in PYTHON_SUFFIXES]
        if path.is_dir():
            users = [file for file in sources if b"transformers" in text.read(file)]
            sources = list(filter(None, (_outermost_init(file, path) for file in users)))
        if not sources:
            raise CacheError(
                f"{path} holds no package that uses transformers; give the package an __init__.py, "
                "or start its scripts with `kvcompat run --release`"
            )
        found += sources
    return list(dict.fromkeys(found))


def _outermost_init(file: Path, root: Path) -> Path | None:
    inits = (root / folder / "__init__.py" for folder in reversed(file.relative_to(root).parents))
    return next(filter(Path.is_file, inits), None)


def pin_file(path: Path, release: str | None) -> Fixed:
    from kvcompat.downstream.source.rewrite import add_pin  # libcst is slow to import

    data = text.read(path)
    source = text.decode(data)
    module = Module(text.parse(source), source.split("\n"))
    for call in module.nodes(ast.Call):
        if module.resolve(call.func) == "kvcompat.pin":
            if release is not None and release not in map(constant, call.args[:1]):
                raise CacheError(f"line {call.lineno} pins another release already; change it there")
            return Fixed(None, [])
    release = release or required_release([path]).release
    parse_release(release)
    return Fixed((data, add_pin(data, release)), [])
