"""The private copy of a release: its module names, and the finder that loads them from its folder."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from packaging.version import Version

from kvcompat.downstream.releases.companions import hub_kernels_folder
from kvcompat.downstream.releases.store import Fetched

REMOTE_CODE = "transformers_modules"  # the package that holds the code of hub models

# The places where a release spells out a name that it would share with the other releases in the process.
_SHARED_NAMES = re.compile(
    rb"""
    "transformers(?=\.)                 # its own modules, as in `cls.__module__.startswith("transformers.")`
    | "transformers_modules(?=")
    | "transformers\w*(?=::) | torch\.ops\.transformers\w*  # its custom operators
    | smart_apply\b                     # a method that it adds to nn.Module, with another signature in each release
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class PrivateCopy:
    release: Fetched
    companions: tuple[Fetched, ...] = ()

    @cached_property
    def suffix(self) -> str:
        return "_" + self.release.version.replace(".", "_")

    @cached_property
    def folders(self) -> dict[str, Path]:
        """The packages that get private names, and where each lies. All others are the environment's.

        The installed `kernels` may be too new for a release that does not bring its own, which then finds none.
        """
        names = ["transformers", "huggingface_hub"]
        if hub_kernels_folder() or (self.release.folder / "kernels").exists():
            names.append("kernels")
        if self._own_version("tokenizers") > Version(metadata.version("tokenizers")):
            names.append("tokenizers")
        folders = dict.fromkeys(names, self.release.folder)
        for companion in self.companions:
            folders |= {init.parent.name: companion.folder for init in companion.folder.glob("*/__init__.py")}
        return folders

    def _own_version(self, name: str) -> Version:
        return Version(next(iter(metadata.distributions(name=name, path=[str(self.release.folder)]))).version)

    def private(self, name: str) -> str:
        package, dot, rest = name.partition(".")
        return package + self.suffix + dot + rest if package in self.folders or package == REMOTE_CODE else name

    def public(self, name: str) -> str:
        package, dot, rest = name.partition(".")
        return package.removesuffix(self.suffix) + dot + rest

    def distribution(self, name: str) -> metadata.Distribution:
        folder = self.folders.get(name.lower().replace("-", "_"))
        if folder is None:
            return metadata.distribution(name)
        for found in metadata.distributions(name=name, path=[str(folder)]):
            return found
        raise metadata.PackageNotFoundError(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        public = self.public(name)
        package = public.partition(".")[0]
        if public == name or package not in self.folders:
            return None
        if path is None:
            init = self.folders[package] / package / "__init__.py"
            spec = spec_from_file_location(name, init) if init.exists() else None
        else:
            spec = PathFinder.find_spec(name, path)
        if spec is not None and package == "transformers" and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RenamingLoader(name, spec.loader.path, self.suffix)
        return spec


class _RenamingLoader(SourceFileLoader):
    """Compiles a file with the shared names made private. `kvcompat run` uses the same files, with other bytecode."""

    def __init__(self, name: str, path: str, suffix: str) -> None:
        super().__init__(name, path)
        self._suffix = suffix.encode()

    def source_to_code(self, data: Any, path: Any, **options: Any) -> CodeType:  # type: ignore[override]
        return super().source_to_code(_SHARED_NAMES.sub(lambda name: name[0] + self._suffix, data), path, **options)

    def get_data(self, path: str) -> bytes:
        return super().get_data(_own_bytecode(path))

    def set_data(self, path: str, data: Any, **options: Any) -> None:
        super().set_data(_own_bytecode(path), data, **options)


def _own_bytecode(path: str) -> str:
    return f"{path[:-3]}{zlib.crc32(_SHARED_NAMES.pattern):x}.pyc" if path.endswith(".pyc") else path


class MissingDependencies:
    """The last finder on `sys.meta_path`. It supplies what a release needs and the environment lacks."""

    def __init__(self, copy: PrivateCopy) -> None:
        self._copy, self._path = copy, [str(copy.release.folder)]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = None if path is not None or name in self._copy.folders else PathFinder.find_spec(name, self._path)
        return spec if spec is not None and spec.origin else None  # `bin` is no namespace package

    def find_distributions(self, context: Any) -> Iterator[metadata.Distribution]:
        if context.name and context.path != self._path and context.name.replace("-", "_") not in self._copy.folders:
            wanted = metadata.DistributionFinder.Context(name=context.name, path=self._path)
            yield from PathFinder.find_distributions(wanted)
