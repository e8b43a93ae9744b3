"""The radix tree of stored texts (SGLang, Zheng et al. 2024, arXiv:2312.07104). It knows nothing of tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from kvcompat.reuse.fingerprint import Fingerprint

CODE_BYTES = 8
"""A text is the bytes of its int64 codes. See `reuse.codes`."""

Blocks = tuple[tuple[int, int], ...]
"""See `Record.blocks`."""


@dataclass(eq=False)
class Origin:
    """The model, in one state and on one release, that computed a node."""

    digest: str
    fingerprint: Fingerprint
    devices: dict[int, torch.device] = field(default_factory=dict)
    """Where it keeps each layer's cache, once a request has shown that."""


@dataclass(eq=False, slots=True)
class Node:
    """A run of columns with no branch in it. A node without columns is a namespace's root, or else a *checkpoint*.

    A checkpoint is a leaf with what sliding and linear-attention layers need to go on from its parent's end.
    """

    parent: "Node | None"
    """None in a root, and in a node that has been removed."""
    origin: Origin | None
    start: int
    codes: bytes
    complete_from: int
    """Sliding layers hold only the columns from this one on."""
    blocks: Blocks = ()
    """They lie wholly inside the node."""
    children: "dict[tuple[Origin | None, bytes], Node]" = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return self.start + len(self.codes) // CODE_BYTES

    @property
    def key(self) -> tuple[Origin | None, bytes]:
        return self.origin, self.codes[:CODE_BYTES]

    def lineage(self) -> Iterator["Node"]:
        """The node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def subtree(self) -> list["Node"]:
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def add(self, origin: Origin | None, codes: bytes, complete_from: int, blocks: Blocks = ()) -> "Node":
        child = Node(self, origin, self.stop, codes, complete_from, blocks)
        self.children[child.key] = child
        return child

    def split(self, column: int) -> "Node":
        """Give the columns before `column` to a new parent, and return that."""
        assert self.parent is not None and self.start < column < self.stop
        cut, before = (column - self.start) * CODE_BYTES, blocks_in(self.blocks, 0, column)
        upper = self.parent.add(self.origin, self.codes[:cut], min(self.complete_from, column), before)
        self.parent, self.start, self.codes = upper, column, self.codes[cut:]
        self.complete_from, self.blocks = max(self.complete_from, column), self.blocks[len(before) :]
        upper.children[self.key] = self
        return upper


def blocks_in(blocks: Iterable[tuple[int, int]], start: int, stop: int) -> Blocks:
    """Those that begin in these columns, in order."""
    return tuple(sorted(block for block in blocks if start <= block[0] < stop))


def outside(length: int, blocks: Blocks) -> int:
    """The most columns, up to `length`, that end in no block. Only the token after a block shows that it has ended."""
    for start, stop in sorted(blocks, reverse=True):
        length = start if start < length <= stop else length
    return length


def _shared_columns(node: Node, codes: bytes, offset: int) -> int:
    count = min(len(node.codes), len(codes) - offset) // CODE_BYTES
    if codes.startswith(node.codes, offset):
        return count
    differs = np.frombuffer(node.codes, np.int64, count) != np.frombuffer(codes, np.int64, count, offset)
    return int(differs.argmax()) if differs.any() else count


class Match(NamedTuple):
    """How far a text runs along the tree. It may end inside the last node."""

    nodes: list[Node]
    stop: int

    @classmethod
    def of(cls, top: Node, origins: Sequence[Origin], codes: bytes) -> "Match":
        """Follow `codes` from the end of `top`, through nodes of any of `origins`."""
        nodes, node, stop = [], top, top.stop
        while stop == node.stop and (offset := (stop - top.stop) * CODE_BYTES) < len(codes):
            first = codes[offset : offset + CODE_BYTES]
            children = filter(None, (node.children.get((origin, first)) for origin in origins))
            options = [(_shared_columns(child, codes, offset), child) for child in children]
            if not options:
                break
            shared, node = max(options, key=lambda option: option[0])
            nodes.append(node)
            stop += shared
        return cls(nodes, stop)

    def agrees_with(self, blocks: Blocks) -> bool:
        """Whether a text with these blocks has the stored keys wherever it has the stored codes."""
        stored = blocks_in((block for node in self.nodes for block in node.blocks), 0, self.stop)
        return stored == blocks_in(blocks, 0, self.stop) and outside(self.stop, stored) == self.stop


class Needs(NamedTuple):
    """What a model needs to go on from a column, besides every earlier column of its full layers."""

    window: int | None
    """The widest window of its sliding layers."""
    has_states: bool
    """Whether it has layers, such as linear attention's, that can go on only from a checkpoint."""

    def first_visible(self, seen: int) -> int:
        return 0 if self.window is None else max(seen - self.window + 1, 0)


class Hit(NamedTuple):
    """The part of a match that a model can go on from."""

    nodes: list[Node]
    """In the order of the text, each followed by its checkpoint if that is needed."""
    length: int

    @classmethod
    def of(cls, match: Match, origin: Origin, needs: Needs) -> "Hit":
        """A checkpoint has objects of transformers' in it, so only one of the same release will do."""
        nodes: list[Node] = []
        count = length = complete_from = 0
        for node in match.nodes:
            stop = outside(min(node.stop, match.stop), node.blocks)
            checkpoint = node.children.get((origin, b"")) if stop == node.stop else None
            nodes += filter(None, (node, checkpoint))
            if node.complete_from > node.start:
                complete_from = node.complete_from
            if checkpoint is not None:
                complete_from = min(complete_from, checkpoint.complete_from)
            if (
                stop > node.start
                and complete_from <= needs.first_visible(stop)
                and (checkpoint or not needs.has_states)
            ):
                count, length = len(nodes), stop

        def is_needed(node: Node) -> bool:
            has_window = node.complete_from < node.stop and node.stop > needs.first_visible(length)
            return bool(node.codes) or node.stop == length or has_window

        return cls(list(filter(is_needed, nodes[:count])), length)
