"""The rules of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import kvcompat
from kvcompat.adapters import release

PACKAGE = Path(kvcompat.__file__).parent
ORDER = [
    "cli",
    "bench",
    "verification",
    "downstream",
    "attaching",
    "caches",
    "compression",
    "reuse",
    "adapters",
    "kernels",
]
ORDER += ["storage"]
SOURCES = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in PACKAGE.glob("*/**/*.py")}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = [
        (str(path), name)
        for path, source in SOURCES.items()
        for name in imports(source)
        if name.startswith("kvcompat.") and name.split(".")[1] in ORDER[: ORDER.index(path.parts[0])]
    ]
    assert len(SOURCES) > 50 and upward == []


def test_only_the_adapters_look_at_the_release():
    """The shims of `install` patch transformers by nature; they state their releases, and the installer asks."""
    for path, source in SOURCES.items():
        if path.parts[0] not in ("adapters", "downstream"):
            assert not [name for name in imports(source) if name.split(".")[0] in ("transformers", "packaging")], path
            assert "within(" not in source, path
        if path.parts[0] != "adapters" and "source" not in path.parts:  # `scan` looks for this text in others' code
            assert "transformers.__version__" not in source, path


@pytest.mark.slow
def test_importing_is_lazy_and_changes_nothing():
    program = """
import sys, kvcompat, kvcompat.cli.verify, kvcompat.cli.bench
assert not {"torch", "transformers"} & set(sys.modules)
from transformers import cache_utils
look = lambda: (dict(vars(cache_utils)), dict(vars(cache_utils.DynamicCache)))
before = look()
for name in kvcompat.__all__:
    getattr(kvcompat, name)
assert look() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE.parent)


def test_dev_builds_and_newer_releases_take_the_newest_adapter():
    assert release.within("5.24", version="5.24.0.dev0") and release.within("5.24", version="6.1.0rc1")
    assert not release.within("4.54", version="4.9.2")
    with pytest.raises(kvcompat.CacheError, match=r"4\.36 or newer, but 4\.35\.2"):
        release.require("kvcompat", release.FLOOR, version="4.35.2")
