"""Applies the edits that the rules ask for."""

from collections.abc import Collection

import libcst as cst

from kvcompat.downstream.source.findings import Edit, MoveImport, TakeAvailability
from kvcompat.downstream.source.rewrite.imports import split_import
from kvcompat.downstream.source.rewrite.tree import BY_HAND, Ranges, comments, parse, position, ranges_of
from kvcompat.errors import CacheError

TIGHT_EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class _Editor(cst.CSTTransformer):
    def __init__(self, edits: Collection[Edit], ranges: Ranges) -> None:
        self._homes = {edit.at: edit.module for edit in sorted(edit for edit in edits if isinstance(edit, MoveImport))}
        self._calls = {edit.end for edit in edits if isinstance(edit, TakeAvailability)}
        self._ranges = ranges

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        if position(self._ranges[original_node].end) not in self._calls:
            return updated_node
        (name,) = updated_node.args
        flag = name.with_changes(value=cst.Name("True"), keyword=cst.Name("return_version"), equal=TIGHT_EQUAL)
        name = name.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace(""))
        return cst.Subscript(
            updated_node.with_changes(args=[name, flag]), [cst.SubscriptElement(cst.Index(cst.Integer("0")))]
        )

    def leave_ImportFrom(
        self, original_node: cst.ImportFrom, updated_node: cst.ImportFrom
    ) -> cst.ImportFrom | cst.FlattenSentinel[cst.ImportFrom]:
        if isinstance(original_node.names, cst.ImportStar):
            return updated_node
        homes = [self._homes.get(position(self._ranges[alias].start)) for alias in original_node.names]
        return cst.FlattenSentinel(split_import(updated_node, homes)) if any(homes) else updated_node

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.SimpleStatementLine | cst.FlattenSentinel[cst.SimpleStatementLine]:
        """Gives each part of a split import a line, below the comments of the names that moved."""
        if len(original_node.body) > 1 or len(updated_node.body) == 1:
            _refuse_lost_comments(original_node, updated_node)
            return updated_node
        first, *others = updated_node.body
        moved = [
            cst.EmptyLine(comment=cst.Comment(text))
            for text in (comments(original_node) - comments(updated_node)).elements()
        ]
        comment = updated_node.trailing_whitespace.comment
        line_end = updated_node.trailing_whitespace if comment and "noqa" in comment.value else cst.TrailingWhitespace()
        lines = [
            cst.SimpleStatementLine([part], [] if index else moved, line_end.deep_clone())
            for index, part in enumerate(others)
        ]
        return cst.FlattenSentinel([updated_node.with_changes(body=[first]), *lines])

    def leave_SimpleStatementSuite(
        self, original_node: cst.SimpleStatementSuite, updated_node: cst.SimpleStatementSuite
    ) -> cst.SimpleStatementSuite:
        _refuse_lost_comments(original_node, updated_node)
        return updated_node


def _refuse_lost_comments(
    before: cst.SimpleStatementLine | cst.SimpleStatementSuite,
    after: cst.SimpleStatementLine | cst.SimpleStatementSuite,
) -> None:
    if len(before.body) != len(after.body) and comments(before) - comments(after):
        raise CacheError(f"splitting an import that shares its line would lose a comment; {BY_HAND}")


def apply_edits(data: bytes, edits: Collection[Edit]) -> bytes:
    tree = parse(data)
    return tree.visit(_Editor(edits, ranges_of(tree))).bytes
