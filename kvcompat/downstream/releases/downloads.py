"""Installs a distribution into a folder with pip or uv, which read the user's settings for the index."""

import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from kvcompat.downstream.releases.versions import Wanted
from kvcompat.errors import CacheError

# These say what the environment must hold, and would forbid any other release.
_ENVIRONMENT_RULES = ("PIP_CONSTRAINT", "PIP_REQUIRE_VIRTUALENV", "UV_CONSTRAINT", "UV_OVERRIDE")
_RELAXED = """
# Added by kvcompat: numpy is the environment's, and tokenizers is one that has a wheel for this Python.
deps.update(numpy="numpy", tokenizers="tokenizers")
"""


def download(wanted: Wanted, folder: Path) -> str:
    """Install the distribution alone, and return its version."""
    _install(folder, "--no-deps", str(wanted))
    return _distribution(folder).version


def add_dependencies(folder: Path) -> None:
    """Give the release in the folder all that it requires but numpy, which torch shares with it."""
    listed = map(Requirement, _distribution(folder).requires or ())
    needs = {each.name: str(each) for each in listed if not each.marker or each.marker.evaluate({"extra": ""})}
    needs.pop("numpy", None)
    # Some versions of tokenizers would hold huggingface_hub back to one that accelerate cannot import.
    try:
        _install(folder, "--no-deps", "--only-binary=:all:", needs.pop("tokenizers"))
    except CacheError:
        _install(folder, "--no-deps", "--only-binary=:all:", "tokenizers")
        print("kvcompat: found no wheel of the release's own tokenizers, and took the newest", file=sys.stderr)
    _install(folder, *needs.values())
    table = folder / "transformers" / "dependency_versions_table.py"
    content = table.read_bytes()
    table.unlink()  # uv installs hard links to its cache, which other environments share
    table.write_bytes(content + _RELAXED.encode())


def _distribution(folder: Path) -> Distribution:
    (only,) = distributions(path=[str(folder)])
    return only


def _command() -> list[str]:
    """pip where the environment has it, and otherwise uv, whose environments have no pip."""
    # Not `find_spec`: setuptools takes that for an import of pip and drops its distutils, which torch.compile needs.
    has_pip = PathFinder.find_spec("pip")
    uv = [sys.executable, "-m", "uv"] if find_spec("uv") else [found] if (found := shutil.which("uv")) else []
    commands = {
        "pip": [sys.executable, "-m", "pip", "install", "--no-compile", "--no-user"] if has_pip else [],
        "uv": uv and [*uv, "pip", "install", "--python", sys.executable],
    }
    chosen = os.environ.get("KVCOMPAT_INSTALLER")
    if chosen and not commands.get(chosen):
        raise CacheError(f"KVCOMPAT_INSTALLER is {chosen!r}; set it to pip or uv, whichever is installed")
    command = commands[chosen] if chosen else commands["pip"] or commands["uv"]
    if not command:
        raise CacheError("fetching a release needs pip or uv; run `python -m ensurepip`")
    return command


def _install(folder: Path, *arguments: str) -> None:
    command = [*_command(), "--quiet", "--target", str(folder), *arguments]
    if wheels := os.environ.get("KVCOMPAT_WHEELS"):
        if not os.path.isdir(wheels):
            raise CacheError(f"the folder of wheels {wheels} does not exist")
        command += ["--no-index", "--find-links", Path(wheels).resolve().as_uri()]
    environment = {name: value for name, value in os.environ.items() if name not in _ENVIRONMENT_RULES}
    # In the current folder, `python -m` would find the user's files before the standard library.
    result = subprocess.run(command, cwd=folder.parent, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()[-4:]
        raise CacheError("the installer says:\n" + "\n".join(f"  {line:.300}" for line in lines))
