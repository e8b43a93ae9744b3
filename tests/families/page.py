"""The survey's results, as the end of docs/families.md and as a full table."""

import textwrap
from collections import Counter
from pathlib import Path

import transformers

from kvcompat.tables import table

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
MARK = "<!-- nox -s families writes everything below this line -->\n"
COLUMNS = {
    "dynamic": ("DynamicCache", False),
    "static": ("StaticCache", False),
    "attached": ("DynamicCache", True),
    "attached static": ("StaticCache", True),
    "compressed": ("CompressedCache", True),
}
"""The cache of each column, and whether the model is attached."""


def every_family(results):
    return table(
        [
            {"family": result["family"], "kind": result["kind"]}
            | {column: result.get(column, ("",))[0] for column in ("stock", *COLUMNS)}
            for result in results
        ]
    )


def _listed(title, results):
    names = sorted({result["family"] for result in results})
    return (
        [textwrap.fill(f"- **{title}:** {', '.join(names)}.", 120, subsequent_indent="  ", break_on_hyphens=False)]
        if names
        else []
    )


def write(results):
    compared, kinds = [result for result in results if "dynamic" in result], Counter(each["kind"] for each in results)
    lines = [
        f"transformers {transformers.__version__} has {kinds['causal']} causal and {kinds['seq2seq']} "
        f"sequence-to-sequence families, and the survey adds {kinds['vision']} vision-language ones.",
        f"transformers' own `DynamicCache` decodes right, by hand or in `generate`, in {len(compared)} of them:",
        "",
        "| column | right | right, but reuses nothing | refused by name | wrong or crashed |",
        "|---|---|---|---|---|",
    ]
    for column in COLUMNS:
        counts = Counter(result[column][0] for result in compared)
        cells = counts["right"], counts["no reuse"], counts["refused"], counts["WRONG"] + counts["ERROR"]
        lines.append(f"| {column} | {' | '.join(map(str, cells))} |")
    lines += ["", "## Exceptions", ""]
    verdicts = {"wrong or crashed": ("WRONG", "ERROR"), "refused": ("refused",), "reuses nothing": ("no reuse",)}
    for column in COLUMNS:
        for words, names in verdicts.items():
            lines += _listed(f"{column.capitalize()}, {words}", [each for each in compared if each[column][0] in names])
    for title, verdict in (("transformers' own cache fails", "fails"), ("No tiny model could be built", "not built")):
        lines += _listed(title, [result for result in results if result["stock"][0] == verdict])
    PAGE.write_text(
        PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n", "utf-8"
    )
