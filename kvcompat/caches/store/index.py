"""`Index`: what a `PrefixStore` does. Every method must be called with its lock held."""

import base64
import threading
import weakref
from typing import NamedTuple

import torch

from kvcompat.caches.store.folder import File, Label
from kvcompat.caches.store.pieces import TENSOR_OVERHEAD, CacheRow, Piece
from kvcompat.caches.store.tiers import Tiers, cost
from kvcompat.caches.store.tree import CODE_BYTES, Blocks, Hit, Match, Needs, Node, Origin, blocks_in, outside
from kvcompat.reuse.fingerprint import Fingerprint
from kvcompat.reuse.hashing import text_digest


class Scope(NamedTuple):
    """What a request may read."""

    namespace: str
    """A digest of the user's text."""
    origins: list[Origin]
    """Its own, and then those of other releases that differ from it in nothing that both know."""


class Index:
    def __init__(self, tiers: Tiers) -> None:
        self.tiers, self.lock, self.is_closed = tiers, threading.RLock(), False
        self.requests = self.reused = self.computed = 0
        self._origins: weakref.WeakValueDictionary[str, Origin] = weakref.WeakValueDictionary()

    def _origin(self, fingerprint: Fingerprint) -> Origin:
        digest = text_digest([sorted(part.items()) for part in fingerprint])
        return self._origins.setdefault(digest, Origin(digest, fingerprint))

    def scope(self, namespace: str | None, fingerprint: Fingerprint) -> Scope:
        own = self._origin(fingerprint)
        others = (each for each in self._origins.values() if each is not own)
        return Scope(
            text_digest(namespace), [own, *(each for each in others if not fingerprint.difference(each.fingerprint))]
        )

    # Reading.

    def match(self, scope: Scope, codes: bytes) -> Match:
        root = self.tiers.roots.get(scope.namespace)
        return Match([], 0) if root is None else Match.of(root, scope.origins, codes)

    def find(self, scope: Scope, codes: bytes, needs: Needs) -> Hit:
        return Hit.of(self.match(scope, codes), scope.origins[0], needs)

    def read(self, reader: object, scope: Scope, hits: list[Hit], device: torch.device) -> list[list[Piece]] | None:
        """The pieces of each hit, which stay until `release`. None if a file was lost, so that the hits are void."""
        self.tiers.readers[reader] = [node for hit in hits for node in hit.nodes]
        devices, found = scope.origins[0].devices, []
        for hit in hits:
            if (pieces := self.tiers.fetch(hit.nodes, lambda layer: devices.get(layer, device))) is None:
                self.release(reader)
                return None
            found.append(pieces)
            self.tiers.touch(hit.nodes)
        return found

    def release(self, reader: object) -> None:
        self.tiers.readers.pop(reader, None)

    # Writing.

    def add(self, scope: Scope, codes: bytes, blocks: Blocks, row: CacheRow) -> None:
        """Keep the first columns of `row`, which have these codes."""
        match, origin, stop = self.match(scope, codes), scope.origins[0], len(codes) // CODE_BYTES
        if self.is_closed or not match.agrees_with(blocks):
            return
        origin.devices = row.devices
        try:
            if match.stop < stop:
                self._extend(scope, match, codes, blocks, row)
            # Where this text left another, a third is likely to leave too: at the end of a system prompt, for one.
            for column in {match.stop, stop} - {0} if row.needs != Needs(None, False) else ():
                self._add_checkpoint(scope, codes[: column * CODE_BYTES], row)
        finally:
            match = self.match(scope, codes)
            self.tiers.touch(match.nodes)
            self.tiers.touch(Hit.of(match, origin, row.needs).nodes)
            self.tiers.trim()

    def _node_ending(self, match: Match) -> Node:
        last = match.nodes[-1]
        return last if last.stop == match.stop else self.tiers.split(last, match.stop)

    def _extend(self, scope: Scope, match: Match, codes: bytes, blocks: Blocks, row: CacheRow) -> None:
        """A text that is too long for memory is cut in two, so that its start can stay there."""
        tiers, start, stop = self.tiers, match.stop, len(codes) // CODE_BYTES
        complete_from = min(max(row.worth_keeping_from(stop), start), stop)
        piece = row.piece(start, stop, complete_from)
        parent = self._node_ending(match) if match.nodes else tiers.root(scope.namespace)
        fixed = cost(Node(None, None, 0, b"", 0), piece.columns(stop, stop))
        room = tiers.room(tiers.main, tiers.pinned(parent)) - fixed
        by_token = sum(each[:, :, :1].nbytes for each in piece.tensors) + CODE_BYTES
        whole = piece.nbytes - TENSOR_OVERHEAD * len(piece.tensors) + (stop - start) * CODE_BYTES
        cut = stop if whole <= room else outside(start + max(room, 0) // by_token, blocks)
        for end in sorted({cut, stop} - {start}):
            own, first = codes[parent.stop * CODE_BYTES : end * CODE_BYTES], parent.stop
            parent = parent.add(
                scope.origins[0], own, min(max(complete_from, first), end), blocks_in(blocks, first, end)
            )
            if not tiers.place(parent, piece.columns(first, end)):
                break

    def _add_checkpoint(self, scope: Scope, codes: bytes, row: CacheRow) -> None:
        """If the model could not go on from the end of `codes` without one, and the row has what that takes."""
        match, origin, needs, column = self.match(scope, codes), scope.origins[0], row.needs, len(codes) // CODE_BYTES
        if match.stop < column or Hit.of(match, origin, needs).length == column:
            return
        has_window = Hit.of(match, origin, needs._replace(has_states=False)).length == column
        first = column if has_window else needs.first_visible(column)
        if first < row.complete_from or (needs.has_states and column != row.length):
            return
        if outside(column, match.nodes[-1].blocks) == column:
            parent = self._node_ending(match)
            if (origin, b"") not in parent.children:
                self.tiers.place(parent.add(origin, b"", first), row.checkpoint(column, first))

    # The folder.

    def scan(self) -> None:
        """Follow what has happened in the folder: before this store was opened, or in another process since."""
        if (folder := self.tiers.folder) is None:
            return
        listed = {name: (facts.st_size, facts.st_mtime_ns) for name, facts in folder.listing()}
        for file in [file for name, file in folder.files.items() if name not in listed]:
            self.tiers.lose(file)
        known = list(folder.files.values())
        labels = {name: folder.label_of(name) for name in listed.keys() - folder.files.keys()}
        found = []
        for name in sorted(labels, key=lambda name: getattr(labels[name], "start", 0)):
            label = labels.pop(name)
            if label is None or (adopted := self._adopt(name, listed[name][0], label)) is None:
                folder.delete(name)
            else:
                found.append(folder.add(adopted))
        used = {file: listed[file.name][1] for file in found}
        for file in reversed(found):
            if file.parent in used:
                used[file.parent] = max(used[file.parent], used[file])
        for file in (*sorted(found, key=lambda file: (used[file], -file.start)), *known):
            folder.files.move_to_end(file.name)
        self.tiers.trim()

    def _adopt(self, name: str, size: int, label: Label) -> File | None:
        """Put a file's columns into the tree. None if the columns before them are lost, or no other file is needed."""
        tiers, start, codes = self.tiers, label.start, base64.b64decode(label.codes)
        assert tiers.folder is not None
        parent = tiers.folder.files.get(label.follows)
        if not start:
            top = tiers.root(label.follows)
        elif parent and (node := next((each for each in parent.last.lineage() if each.start < start), None)):
            top = self._node_ending(Match([node], start))
        else:
            return None
        origin = top.origin if label.fingerprint is None else self._origin(Fingerprint(**label.fingerprint))
        assert origin is not None
        blocks, match = tuple((first, stop) for first, stop in label.blocks), Match.of(top, [origin], codes)
        if not match.agrees_with(blocks) or (not codes and (origin, b"") in top.children):
            return None
        last = self._node_ending(match) if match.nodes else top
        nodes = [*match.nodes[:-1], last] if match.nodes else []
        if rest := codes[(match.stop - start) * CODE_BYTES :]:
            complete_from = max(label.complete_from, match.stop)
            nodes.append(last.add(origin, rest, complete_from, tuple(each for each in blocks if each[0] >= match.stop)))
        elif not codes:
            nodes.append(top.add(origin, b"", label.complete_from))
        file = File(name, size, parent, start, nodes[-1])
        for node in nodes:
            if node not in tiers.saved and min(label.complete_from, node.stop) <= node.complete_from:
                tiers.bind(node, file)
        return file

    def forget(self) -> None:
        """Empty the tree. The files stay."""
        for root in list(self.tiers.roots.values()):
            for node in list(root.children.values()):
                self.tiers.remove(node)
