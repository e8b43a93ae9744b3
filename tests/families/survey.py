"""Verify a tiny model of every family in the installed release, or of those named.

It prints what is not right, and exits with 1 if anything is neither right nor refused by name.
"""

import argparse
import json
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

import tiny
import torch
import transformers

import kvcompat
from kvcompat.adapters import loading
from kvcompat.verification.factories import factory_for

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
MARK = "<!-- nox -s families writes everything below this line -->\n"
COLUMNS = {
    "dynamic": "DynamicCache",
    "static": "StaticCache",
    "attached": "DynamicCache",
    "compressed": "CompressedCache",
}
VISION = ["gemma3", "idefics3", "internvl", "llava", "mistral3", "qwen2_vl", "qwen3_vl"]


def _outcome(model, column, trusted):
    """Only the checks that transformers' own cache passes count: the others show faults of the model."""
    try:
        if column == "attached":
            kvcompat.attach(model)
        report = kvcompat.verify(model, factory_for(COLUMNS[column], model))
    except kvcompat.CacheError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        return "ERROR", repr(error)
    failures = [check for check in report.failures if check.name in trusted]
    worst = min(failures, key=lambda check: (check.status != "FAIL", "differ" not in check.detail), default=None)
    if worst is None:
        return "right", ""
    verdict = "refused" if worst.status == "refused" else "WRONG" if "differ" in worst.detail else "ERROR"
    return verdict, f"{worst.name}: {worst.detail}"


def survey(job):
    kind, family = job
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    result = {"kind": kind, "family": family}
    try:
        model = tiny.build(kind, family)
    except Exception as error:
        return result | {"stock": ("not built", repr(error))}
    try:
        stock = kvcompat.verify(model, lambda: loading.stock_dynamic(model.config))
    except Exception as error:
        return result | {"stock": ("fails", repr(error))}
    trusted = {check.name for check in stock.checks if check not in stock.failures}
    if not {"decoding", "generate"} & trusted:
        return result | {"stock": ("fails", f"{stock.failures[0].name}: {stock.failures[0].detail}")}
    trusted |= {"reset"} if "decoding" in trusted else set()  # on many releases its `reset` keeps the length
    faults = ", ".join(check.name for check in stock.failures)
    details = "; ".join(check.detail for check in stock.failures)
    result["stock"] = (f"fails {faults}", details) if faults else ("right", "")
    return result | {column: _outcome(model, column, trusted) for column in COLUMNS}


def jobs(names):
    every = [(kind, family) for kind, families in tiny.KINDS.items() for family in sorted(families)]
    return [job for job in every if (job[0] != "vision" or job[1] in VISION) and (not names or job[1] in names)]


def page(results):
    compared = [result for result in results if "dynamic" in result]
    kinds = Counter(result["kind"] for result in results)
    lines = [
        f"On transformers {transformers.__version__} there are {kinds['causal']} causal and {kinds['seq2seq']} "
        f"sequence-to-sequence families, and {kinds['vision']} vision-language ones are added.",
        f"transformers' own `DynamicCache` decodes right, by hand or in `generate`, in {len(compared)} of them.",
        "",
        "| cache | right | refused by name | wrong or crashed |",
        "|---|---|---|---|",
    ]
    for column in COLUMNS:
        counts = Counter(result[column][0] for result in compared)
        share = f"{counts['right']} ({counts['right'] / len(compared):.0%})"
        lines.append(
            f"| {column} | {share} | {counts['refused']} | {counts.total() - counts['right'] - counts['refused']} |"
        )
    lines += ["", f"| family | kind | transformers' own | {' | '.join(COLUMNS)} |", "|---" * 7 + "|"]
    for result in results:
        cells = (result.get(column, ("",))[0] for column in ("stock", *COLUMNS))
        lines.append(f"| {result['family']} | {result['kind']} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def faults(result):
    allowed = {column: ("right",) if column == "dynamic" else ("right", "refused") for column in COLUMNS}
    return [column for column in COLUMNS if column in result and result[column][0] not in allowed[column]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="also write every result, with its reason, to this file")
    parser.add_argument("--write", action="store_true", help="write the table of docs/families.md")
    args = parser.parse_args()
    results = []
    with multiprocessing.Pool(args.jobs) as pool:
        for result in pool.imap(survey, jobs(args.families)):
            results.append(result)
            for column in ("stock", *COLUMNS):
                if result.get(column, ("right",))[0] != "right":
                    print(
                        result["kind"],
                        result["family"],
                        column,
                        *(" ".join(each.split()) for each in result[column]),
                        sep=" | ",
                        flush=True,
                    )
    if args.json:
        args.json.write_text(json.dumps(results), encoding="utf-8")
    if args.write:
        PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + page(results), "utf-8")
    return int(any(map(faults, results)))


if __name__ == "__main__":
    sys.exit(main())
