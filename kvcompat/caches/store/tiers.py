"""`Tiers`: where each node's piece is kept, and which gives way when a tier is full."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from kvcompat.caches.store.folder import File, Folder, Label, with_parents
from kvcompat.caches.store.pieces import Piece
from kvcompat.caches.store.tree import Node
from kvcompat.errors import CacheError

NODE_OVERHEAD = 1024
"""The bytes of a node, and of its entries in the tables here."""
SAVED_OVERHEAD = 2560
"""The bytes of a node that is in a file, with the holes that such small, lasting objects leave in the heap."""
HOST = torch.device("cpu")


def cost(node: Node, piece: Piece) -> int:
    return piece.nbytes + len(node.codes) + NODE_OVERHEAD


@dataclass
class Memory:
    """One tier in memory."""

    limit: int
    held: OrderedDict[Node, tuple[Piece, int]] = field(default_factory=OrderedDict)
    """Each node's piece and its cost, the least recently used first. A node is used whenever a child is."""
    nbytes: int = 0

    def put(self, node: Node, piece: Piece) -> None:
        """A node that is there already keeps its place in the order."""
        size = cost(node, piece)
        self.nbytes += size - self.held.get(node, (None, 0))[1]
        self.held[node] = piece, size

    def discard(self, node: Node) -> None:
        self.nbytes -= self.held.pop(node, (None, 0))[1]


class Tiers:
    """A node is in at most one of `main` and `host`, and perhaps in a file. One that is nowhere leaves the tree."""

    def __init__(self, max_bytes: int, max_host_bytes: int | None, folder: Folder | None, max_disk_bytes: int) -> None:
        self.main, self.host, self.folder = Memory(max_bytes), Memory(max_host_bytes or 0), folder
        self.max_bytes, self.max_host_bytes, self.max_disk_bytes = max_bytes, max_host_bytes, max_disk_bytes
        self.roots: dict[str, Node] = {}
        """By the digest of their namespace."""
        self.namespaces: dict[Node, str] = {}
        self.saved: dict[Node, File] = {}
        self.readers: dict[object, list[Node]] = {}
        """The nodes that each running request reads."""
        self._has_warned = False

    # The tree.

    def root(self, namespace: str) -> Node:
        if namespace not in self.roots:
            self.roots[namespace] = root = Node(None, None, 0, b"", 0)
            self.namespaces[root] = namespace
        return self.roots[namespace]

    def split(self, node: Node, column: int) -> Node:
        """See `Node.split`. The halves get memory of their own, so that the later one can be freed."""
        start, memory = node.start, self._memory_of(node)
        cuts = ((start, column), (column, node.stop))
        halves = [memory.held[node][0].columns(*cut).copied() for cut in cuts] if memory else []
        upper = node.split(column)
        if memory:
            memory.put(upper, halves[0])
            memory.put(node, halves[1])
        if node in self.saved:
            self.bind(upper, self.saved[node])
        return upper

    def bind(self, node: Node, file: File) -> None:
        self.saved[node] = file
        file.nodes.append(node)

    def remove(self, node: Node) -> None:
        """With all that follows it."""
        if (parent := node.parent) is None:
            return
        del parent.children[node.key]
        for each in node.subtree():
            each.parent, each.children = None, {}
            self.main.discard(each)
            self.host.discard(each)
            if (file := self.saved.pop(each, None)) is not None:
                file.nodes.remove(each)
        if not parent.children and parent in self.namespaces:
            del self.roots[self.namespaces.pop(parent)]

    def touch(self, nodes: list[Node]) -> None:
        """`nodes` are in the order of their text."""
        for node in reversed(nodes):
            if memory := self._memory_of(node):
                memory.held.move_to_end(node)
        if self.folder is not None:
            self.folder.touch([self.saved[node] for node in nodes if node in self.saved])

    def pinned(self, *nodes: Node) -> set[Node]:
        """These, those that requests are reading, and all their ancestors."""
        found: set[Node] = set()
        for node in (*nodes, *(node for read in self.readers.values() for node in read)):
            _add_lineage(found, node)
        return found

    # Memory.

    def _memory_of(self, node: Node) -> Memory | None:
        return self.main if node in self.main.held else self.host if node in self.host.held else None

    def room(self, memory: Memory, pinned: Iterable[Node]) -> int:
        """The bytes that would be free if every other node gave way."""
        return self._limit(memory) - sum(memory.held[node][1] for node in pinned if node in memory.held)

    def _limit(self, memory: Memory) -> int:
        """What is known of the files takes memory too, but it may not crowd out everything."""
        index = SAVED_OVERHEAD * len(self.saved) if memory is self.main else 0
        return memory.limit - min(index, memory.limit // 2)

    def make_room(self, memory: Memory, nbytes: int, pinned: set[Node]) -> bool:
        if nbytes > self.room(memory, pinned) and nbytes:
            return False
        while memory.nbytes + nbytes > self._limit(memory):
            if (oldest := next((node for node in memory.held if node not in pinned), None)) is None:
                return False
            self._demote(oldest, memory.held[oldest][0], memory, _add_lineage(set(pinned), oldest))
        return True

    def trim(self) -> None:
        """Return to the limits, which a split or a file of another process may have passed."""
        for memory in (self.main, self.host):
            if memory.nbytes > self._limit(memory) and not self.make_room(memory, 0, self.pinned()):
                self.make_room(memory, 0, set())  # a request keeps the tensors that it reads
        if self.folder is not None and self.folder.nbytes > self.max_disk_bytes:
            self._make_room_on_disk(0, self.pinned())

    def place(self, node: Node, piece: Piece) -> bool:
        """Keep a copy of a new node's piece in the first tier that has room. If none has, the node is removed."""
        if self.max_host_bytes is None and not all(tensor.is_cpu for tensor in piece.tensors):
            self.host.limit = self.max_bytes
        try:
            pinned = self.pinned(node)
            if self.make_room(self.main, cost(node, piece), pinned):
                self.main.put(node, piece.copied())
            else:
                self._demote(node, piece, self.main, pinned)
        finally:
            if not (self._memory_of(node) or node in self.saved):
                self.remove(node)
        return node.parent is not None

    def _demote(self, node: Node, piece: Piece, source: Memory, pinned: set[Node]) -> None:
        if source is self.main and self.make_room(self.host, cost(node, piece), pinned):
            self.host.put(node, piece.copied(lambda layer: HOST))
        elif not self.save(node, piece, pinned):
            self.remove(node)
        source.discard(node)

    def fetch(self, nodes: list[Node], device_of: Callable[[int], torch.device]) -> list[Piece] | None:
        """The pieces of nodes that are being read, which return to `main` if they fit. None if a file was lost."""
        pieces, read = [], {}
        for node in nodes:
            memory = self._memory_of(node)
            if memory is self.main:
                pieces.append(self.main.held[node][0])
                continue
            if memory is None:
                assert self.folder is not None
                if (file := self.saved[node]) not in read:
                    read = {file: self.folder.read(file)}
                if (piece := read[file]) is None:
                    self.lose(file)
                    return None
                is_whole = (file.start, piece.stop) == (node.start, node.stop)
                piece = piece if is_whole else piece.columns(node.start, node.stop)
                is_ready = is_whole and all(device_of(layer) == HOST for layer in (*piece.pairs, *piece.states))
            else:
                piece, is_ready = memory.held[node][0], False
            fits = self.make_room(self.main, cost(node, piece), self.pinned())
            pieces.append(piece if is_ready else piece.copied(device_of))
            if fits:
                self.main.put(node, pieces[-1])
                self.host.discard(node)
        return pieces

    # The disk.

    def save(self, node: Node, piece: Piece, pinned: set[Node]) -> bool:
        """Write the node, after those of its ancestors that are in no file. `pinned` must include them all."""
        if self.folder is None or node in self.saved:
            return node in self.saved
        lineage = list(node.lineage())[::-1]
        for each in lineage:
            if each not in self.saved:
                memory = self._memory_of(each)
                if not self._write(each, piece if memory is None else memory.held[each][0], pinned):
                    break
        self.folder.touch([self.saved[each] for each in lineage if each in self.saved])
        return node in self.saved

    def _write(self, node: Node, piece: Piece, pinned: set[Node]) -> bool:
        assert self.folder is not None and node.parent is not None
        parent = self.saved.get(node.parent)
        label = Label.of(node, self.namespaces[node.parent] if parent is None else parent.name)
        if (file := self.folder.files.get(label.name)) is None:
            if not self._make_room_on_disk(piece.nbytes + 2 * len(repr(label)), pinned):
                return False
            try:
                file = self.folder.add(File(label.name, self.folder.write(label, piece), parent, node.start, node))
            except (CacheError, OSError) as error:
                if not self._has_warned:
                    self._has_warned = True
                    warnings.warn(f"PrefixStore drops what it cannot save: {error}", RuntimeWarning, stacklevel=2)
                return False
        self.bind(node, file)
        return True

    def _make_room_on_disk(self, nbytes: int, pinned: set[Node]) -> bool:
        assert self.folder is not None
        kept = with_parents(map(self.saved.get, pinned))
        if nbytes and nbytes + sum(file.size for file in kept) > self.max_disk_bytes:
            return False
        while self.folder.nbytes + nbytes > self.max_disk_bytes:
            if (oldest := next((file for file in self.folder.files.values() if file not in kept), None)) is None:
                return False
            self.lose(oldest)
        return True

    def lose(self, file: File) -> None:
        """Delete a file, and the nodes that were nowhere else."""
        assert self.folder is not None
        self.folder.delete(file.name)
        while file.nodes:
            del self.saved[node := file.nodes.pop()]
            if not self._memory_of(node):
                self.remove(node)

    def flush(self) -> None:
        """The least recently used first, so that the others stay if the disk has no room for all."""
        for memory in (self.host, self.main) if self.folder is not None else ():
            for node in list(memory.held):
                if node in memory.held and node not in self.saved:
                    self.save(node, memory.held[node][0], self.pinned(node))


def _add_lineage(found: set[Node], node: Node) -> set[Node]:
    for each in node.lineage():
        if each in found:
            break
        found.add(each)
    return found
