"""Whatever the layout of a file, `fix` changes only what it means to, and only once."""

import ast
import io
import re
import tokenize

import pytest

from kvcompat import CacheError
from kvcompat.downstream.source.fixer import fix_source
from kvcompat.downstream.source.scanner import scan_source
from kvcompat.downstream.source.selection import Selection

pytest.importorskip("libcst")
hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=120)

NAMES = ["AutoModel", "Cache", "DynamicCache", "HybridCache", "SinkCache as Sink", "AdamW"]
STATEMENTS = [
    "x = 'é'  # plain",
    "c = DynamicCache(); c.key_cache",
    "isinstance(c, Cache)",
    "# above\nout.past_key_values[0]",
    "@wrap\nclass C(Cache):\n\tpass\n\t# tail",
    "def f(cache):\n  return cache.get_usable_length(1)\n\n",
    "if _is_package_available(  # why\n    'a',  # name\n): pass",
]


@st.composite
def imports(draw):
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True))
    if draw(st.booleans()):
        listed = draw(st.sampled_from([", ", ",", ", \\\n  "])).join(names)
    else:
        gaps = st.sampled_from(["", " ", "\n    ", "  # after\n    ", "\n    # own line\n    "])
        listed = (
            "(" + ",".join(draw(gaps) + name for name in names) + draw(st.sampled_from(["", ","])) + draw(gaps) + ")"
        )
    return (
        draw(st.sampled_from(["", "if x:\n    "]))
        + f"from transformers import {listed}"
        + draw(st.sampled_from(["", "  # end", ";"]))
    )


@st.composite
def files(draw):
    head = draw(st.sampled_from(["", '"""Doc."""\n', "# licence\nfrom __future__ import annotations\n"]))
    head += "from transformers.utils.import_utils import _is_package_available\n"
    body = "\n".join(draw(st.lists(imports() | st.sampled_from(STATEMENTS), min_size=1, max_size=5)))
    text = head + body + draw(st.sampled_from(["", "\n"]))
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))).encode(
        draw(st.sampled_from(["utf-8", "utf-8-sig"]))
    )


def comments(data):
    return sorted(
        token.string for token in tokenize.tokenize(io.BytesIO(data).readline) if token.type == tokenize.COMMENT
    )


def bound_names(data):
    statements = (node for node in ast.walk(ast.parse(data)) if isinstance(node, ast.ImportFrom))
    return sorted(ast.unparse(alias) for node in statements for alias in node.names)


def other_code(data):
    lines = ast.unparse(ast.parse(data)).replace(", return_version=True)[0]", ")").splitlines()
    return [line for line in lines if line and not re.match(r"\s*(from |import kvcompat$|kvcompat.install\(\)$)", line)]


@seeded
@hypothesis.given(files())
def test_fix_keeps_the_rest_and_is_idempotent(before):
    result = fix_source(before, Selection())
    after = result.change[1] if result.change else before
    compile(after, "fixed", "exec")
    assert fix_source(after, Selection()) == (None, result.left)
    assert all("AdamW" in found.message for found in result.left)
    assert comments(after) == comments(before)
    assert bound_names(after) == bound_names(before)
    assert other_code(after) == other_code(before)
    assert set(re.findall(rb"\r?\n|^\xef\xbb\xbf", after)) == set(re.findall(rb"\r?\n|^\xef\xbb\xbf", before))


@seeded
@hypothesis.given(files(), st.integers(0, 300), st.binary(max_size=3), st.integers(0, 5))
def test_damaged_source_is_refused_or_scanned_with_true_positions(data, at, junk, dropped):
    data = data[:at] + junk + data[at + dropped :]
    try:
        findings = scan_source(data, Selection())
    except CacheError as error:
        assert str(error).startswith(("cannot parse", "cannot decode"))
    else:
        lines = data.splitlines()
        assert all(found.at.column <= len(lines[found.at.line - 1]) for found in findings)
