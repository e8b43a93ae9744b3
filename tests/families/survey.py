"""Verify a tiny model of every family in the installed release, or of those named.

It prints what is not right, and exits with 1 if anything is neither right nor refused by name.
"""

import argparse
import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import page
import tiny
import torch
import transformers

import kvcompat
from kvcompat.adapters import loading
from kvcompat.verification.checks import NOT_REUSED
from kvcompat.verification.factories import factory_for
from kvcompat.verification.report import Check
from kvcompat.verification.subject import Subject
from kvcompat.verification.trial import distance

VISION = ["gemma3", "idefics3", "internvl", "llava", "mistral3", "qwen2_vl", "qwen3_vl"]
# transformers' own cache skips these checks, or on many releases fails them, so other checks vouch for the model.
VOUCHED_BY = {"reset": {"decoding"}, "baseline": {"decoding"}, "reuse": {"generate"}}
VOUCHED_BY["shared"] = {"decoding", "generate", "batch"}


def drafts(model, make):
    """`generate` with prompt lookup, whose drafts a random model rejects, against the uncached forward pass."""
    subject = Subject(model, 1e-3)
    if subject.encodes:
        return Check("drafts", "skip")
    prompt = subject.tokens(1, 4, 0).repeat(1, 3)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True, subject.calls.generate_keyword: make()}
    try:
        with torch.no_grad():
            output = model.generate(
                input_ids=prompt, attention_mask=torch.ones_like(prompt), prompt_lookup_num_tokens=3, **options
            )
            text = output.sequences[:, :-1]
            error = distance(torch.stack(output.logits, 1), subject.uncached(text, torch.ones_like(text), {}, 4))
    except kvcompat.CacheError as refusal:
        return Check("drafts", "refused", detail=str(refusal))
    except Exception as error:
        return Check("drafts", "FAIL", detail=repr(error))
    return Check("drafts", "pass" if error <= subject.tolerance else "FAIL", error, detail="the logits differ")


def outcome(model, column, trusted):
    """Only the `trusted` checks count: the others show faults of the model."""
    name, attached = page.COLUMNS[column]
    try:
        make = factory_for(name, kvcompat.attach(model) if attached else model)
        checks = [*kvcompat.verify(model, make).checks]
        checks += [drafts(model, make)] if attached and name != "CompressedCache" and "drafts" in trusted else []
    except kvcompat.CacheError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        return "ERROR", repr(error)
    checks = [check for check in checks if check.name in trusted]
    for status in ("FAIL", "refused"):
        if found := [check for check in checks if check.status == status]:
            is_wrong = any("differ" in check.detail or " holds are " in check.detail for check in found)
            verdict = "refused" if status == "refused" else "WRONG" if is_wrong else "ERROR"
            return verdict, f"{', '.join(check.name for check in found)}: {found[0].detail}"
    detail = next((check.detail for check in checks if check.name == "reuse"), "")
    recomputes = detail.startswith(NOT_REUSED) and not model.config.is_encoder_decoder
    return ("no reuse", detail) if recomputes else ("right", "")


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
    trusted = {check.name for check in stock.checks if check not in stock.failures} - VOUCHED_BY.keys()
    if not {"decoding", "generate"} & trusted:
        return result | {"stock": ("fails", f"{stock.failures[0].name}: {stock.failures[0].detail}")}
    trusted |= {name for name, others in VOUCHED_BY.items() if others <= trusted}
    trusted |= {"drafts"} if drafts(model, lambda: loading.stock_dynamic(model.config)).status == "pass" else set()
    faults = ", ".join(check.name for check in stock.failures)
    details = "; ".join(check.detail for check in stock.failures)
    result["stock"] = (f"fails {faults}", details) if faults else ("right", "")
    return result | {column: outcome(model, column, trusted) for column in page.COLUMNS}


def jobs(names):
    every = [(kind, family) for kind, families in tiny.KINDS.items() for family in sorted(families)]
    return [job for job in every if (job[0] != "vision" or job[1] in VISION) and (not names or job[1] in names)]


def is_faulty(result):
    """A growing cache must work wherever transformers' does, and be reused wherever that one takes chunks."""
    growing = {"right", "no reuse"} if "chunks" in result["stock"][0] else {"right"}
    return any(
        result[column][0] not in (growing if name == "DynamicCache" else {"right", "no reuse", "refused"})
        for column, (name, _) in page.COLUMNS.items()
        # The oracle of a compressed cache needs cached passes by hand, in which such a model fails with any cache.
        if column in result and not (name == "CompressedCache" and "decoding" in result["stock"][0])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="keep every result in this file, beside those of earlier runs")
    parser.add_argument("--table", action="store_true", help="print a row for every family")
    parser.add_argument("--write", action="store_true", help="write the results into docs/families.md")
    args = parser.parse_args()
    if unknown := set(args.families) - {family for _, family in jobs([])}:
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    earlier = json.loads(args.json.read_text(encoding="utf-8")) if args.json and args.json.exists() else []
    results = {(result["kind"], result["family"]): result for result in earlier}
    with multiprocessing.Pool(args.jobs) as pool:
        for result in pool.imap(survey, jobs(args.families)):
            results[result["kind"], result["family"]] = result
            for column in ("stock", *page.COLUMNS):
                if result.get(column, ("right",))[0] != "right":
                    words = (" ".join(each.split()) for each in result[column])
                    print(result["kind"], result["family"], column, *words, sep=" | ", flush=True)
            if args.json:
                args.json.write_text(json.dumps(list(results.values())), encoding="utf-8")
    if args.table:
        print(page.every_family(list(results.values())))
    if args.write:
        if missing := set(jobs([])) - results.keys():
            parser.error(f"--write needs the results of every family, and {len(missing)} are missing")
        page.write([results[job] for job in jobs([])])
    return int(any(map(is_faulty, results.values())))


if __name__ == "__main__":
    sys.exit(main())
