"""Reads source into a tree that is known to give the same bytes back."""

from collections import Counter
from collections.abc import Mapping

import libcst as cst
from libcst.metadata import CodePosition, CodeRange, MetadataWrapper, PositionProvider

from kvcompat.downstream.source.findings import Position
from kvcompat.errors import CacheError

BY_HAND = "mend by hand what `kvcompat scan` lists"
Ranges = Mapping[cst.CSTNode, CodeRange]


def parse(data: bytes) -> cst.Module:
    try:
        tree = cst.parse_module(data)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise CacheError(f"libcst cannot parse it ({str(error).splitlines()[0]}); {BY_HAND}") from error
    if data.endswith(b"\r"):  # libcst takes a last lone carriage return for no line end at all
        tree = tree.with_changes(has_trailing_newline=True)
    if tree.bytes != data:
        raise CacheError(f"libcst would change its layout in places that need no fix; {BY_HAND}")
    return tree


def ranges_of(tree: cst.Module) -> Ranges:
    return MetadataWrapper(tree, unsafe_skip_copy=True).resolve(PositionProvider)


def position(place: CodePosition) -> Position:
    return Position(place.line, place.column + 1)


def comments(node: cst.CSTNode) -> Counter[str]:
    if isinstance(node, cst.Comment):
        return Counter([node.value])
    return sum(map(comments, node.children), Counter())
