"""Splits a `from` import, so that some of its names come from other modules."""

from collections.abc import Sequence

import libcst as cst


def _dotted(module: str) -> cst.Attribute | cst.Name:
    parent, _, name = module.rpartition(".")
    return cst.Attribute(_dotted(parent), cst.Name(name)) if parent else cst.Name(name)


def _with_comment_of(alias: cst.ImportAlias, space: cst.BaseParenthesizableWhitespace) -> cst.CSTNode:
    if not isinstance(space, cst.ParenthesizedWhitespace):
        return space
    own = alias.comma.whitespace_after if isinstance(alias.comma, cst.Comma) else None
    line_end = own.first_line if isinstance(own, cst.ParenthesizedWhitespace) else cst.TrailingWhitespace()
    return space.with_changes(first_line=line_end)


def _keep(statement: cst.ImportFrom, names: Sequence[cst.ImportAlias], kept: list[cst.ImportAlias]) -> cst.ImportFrom:
    if kept[-1] is names[-1]:
        return statement.with_changes(names=kept)
    # The new last name takes the old one's way of closing the list, with its own comment. That whitespace hangs on
    # the trailing comma if there is one, and on the bracket otherwise.
    comma, bracket = names[-1].comma, statement.rpar
    if isinstance(comma, cst.Comma):
        comma = comma.with_changes(whitespace_after=_with_comment_of(kept[-1], comma.whitespace_after))
    if bracket:
        bracket = bracket.with_changes(whitespace_before=_with_comment_of(kept[-1], bracket.whitespace_before))
    return statement.with_changes(names=[*kept[:-1], kept[-1].with_changes(comma=comma)], rpar=bracket)


def split_import(statement: cst.ImportFrom, homes: Sequence[str | None]) -> list[cst.ImportFrom]:
    """`homes` has the new module of each name, or None where it stays. What stays comes first."""
    names = statement.names
    assert not isinstance(names, cst.ImportStar)
    if homes[0] and len(set(homes)) == 1:
        return [statement.with_changes(module=_dotted(homes[0]))]
    groups: dict[str | None, list[cst.ImportAlias]] = {}
    for alias, home in zip(names, homes, strict=True):
        groups.setdefault(home, []).append(alias)
    parts = (
        [_keep(statement, names, groups[None]).with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]
        if None in groups
        else []
    )
    for home, aliases in groups.items():
        if home:
            plain = [cst.ImportAlias(alias.name, alias.asname and cst.AsName(alias.asname.name)) for alias in aliases]
            parts.append(cst.ImportFrom(_dotted(home), plain))
    return parts
