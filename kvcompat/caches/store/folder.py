"""`Folder`: the disk tier. Each file has the piece of one node, never changes, and names the file that it follows."""

import base64
import json
import os
import re
import stat
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from kvcompat.caches import files
from kvcompat.caches.encoding import Tree
from kvcompat.caches.store.pieces import Piece
from kvcompat.caches.store.tree import Node
from kvcompat.errors import CacheError
from kvcompat.reuse.hashing import text_digest

_NAME = re.compile(r"prefix1-([0-9a-f]{32})[0-9a-f]{8}\.safetensors")
_DAMAGE = (OSError, CacheError, LookupError, TypeError, ValueError, AttributeError, RuntimeError)


def _name(digest: str) -> str:
    """The last eight digits follow from the others, so that nobody else's file has such a name by chance."""
    return f"prefix1-{digest}{text_digest(digest)[:8]}.safetensors"


class Label(NamedTuple):
    """What a file says of its node. The file's name is a hash of this."""

    follows: str
    """The file that has the column before `start`. If `start` is 0, the digest of the namespace."""
    start: int
    codes: str
    """In base64."""
    complete_from: int
    blocks: list[list[int]]
    fingerprint: dict[str, dict[str, str]] | None
    """None if it is that of the file that this one follows."""

    @classmethod
    def of(cls, node: Node, follows: str) -> "Label":
        assert node.parent is not None and node.origin is not None
        fingerprint = None if node.parent.origin is node.origin else node.origin.fingerprint._asdict()
        codes, blocks = base64.b64encode(node.codes).decode(), [list(block) for block in node.blocks]
        return cls(follows, node.start, codes, node.complete_from, blocks, fingerprint)

    @property
    def name(self) -> str:
        return _name(text_digest(tuple(self)))


@dataclass(eq=False, slots=True)
class File:
    name: str
    size: int
    parent: "File | None"
    start: int
    last: Node
    """The node at which its columns end."""
    nodes: list[Node] = field(default_factory=list)
    """Those that are read from it: more than one, once its node has been split."""


def with_parents(found: Iterable[File | None]) -> set[File]:
    chain: set[File] = set()
    for file in found:
        while file is not None and file not in chain:
            chain.add(file)
            file = file.parent
    return chain


class Folder:
    """Another process may add and delete files at any time, so each is checked when it is read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if path == "":  # as from a variable that is not set
            raise CacheError("path must be a folder, not an empty string; pass None for no disk")
        try:
            self.path = Path(path).expanduser().resolve()
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            os.scandir(self.path).close()
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            raise CacheError(f"path must be a folder, and {path!r} cannot be used as one: {error}") from error
        self.files: OrderedDict[str, File] = OrderedDict()
        """The least recently used first, and so each before the file that it follows."""
        self.nbytes = 0

    def listing(self) -> Iterator[tuple[str, os.stat_result]]:
        """The files that a store of this user's has written."""
        with suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                if (match := _NAME.fullmatch(entry.name)) and _name(match[1]) == entry.name:
                    with suppress(OSError):
                        facts = entry.stat(follow_symlinks=False)
                        if stat.S_ISREG(facts.st_mode) and (os.name == "nt" or facts.st_uid == os.geteuid()):
                            yield entry.name, facts

    def label_of(self, name: str) -> Label | None:
        """Read only the header. None if that is damaged."""
        with suppress(*_DAMAGE), open(os.path.join(self.path, name), "rb") as file:
            if (size := int.from_bytes(file.read(8), "little")) <= files.MAX_HEADER_BYTES:
                return _checked(json.loads(json.loads(file.read(size))["__metadata__"]["cache"]), name)
        return None

    def read(self, file: File) -> Piece | None:
        """None if the file is gone or damaged."""
        with suppress(*_DAMAGE), torch.inference_mode(False):
            tree = files.read(self.path / file.name, torch.device("cpu"))
            if _checked(tree, file.name):
                pairs = {index: (keys, values) for index, keys, values in tree["layers"]}
                return Piece(tree["stop"], pairs, dict(tree["states"]))
        return None

    def write(self, label: Label, piece: Piece) -> int:
        """Returns the size of the file."""
        path, layers = self.path / label.name, [[index, *pair] for index, pair in piece.pairs.items()]
        tree = {"prefix": label._asdict(), "stop": piece.stop, "layers": layers, "states": list(piece.states.items())}
        if path.is_symlink():  # which `files.write` would follow
            path.unlink()
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        files.write(tree, path, 0o600)
        return path.stat().st_size

    def add(self, file: File) -> File:
        self.files[file.name] = file
        self.nbytes += file.size
        return file

    def delete(self, name: str) -> None:
        if (file := self.files.pop(name, None)) is not None:
            self.nbytes -= file.size
        with suppress(OSError):
            os.unlink(self.path / name)

    def touch(self, used: Collection[File]) -> None:
        """The time of the last file tells the next process that all of them were used."""
        known = sorted((file for file in with_parents(used) if self.files.get(file.name) is file), key=_depth)
        for file in reversed(known):
            self.files.move_to_end(file.name)
        with suppress(OSError, IndexError):
            os.utime(os.path.join(self.path, known[-1].name))


def _depth(file: File) -> tuple[int, int]:
    return file.start, file.last.stop


def _checked(tree: Tree, name: str) -> Label | None:
    label = Label(**tree["prefix"])
    return label if label.name == name else None
