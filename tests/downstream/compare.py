"""Compare old code on new releases, under `kvcompat run`, with the same code on the release it was written for.

python tests/downstream/compare.py [--quick] [--on 4.57 latest] [NAME ...]
"""

import argparse
import importlib
import os
import subprocess
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path

from kvcompat.downstream.releases import store
from kvcompat.downstream.releases.versions import parse_release

HERE = Path(__file__).resolve().parent


def fetch_sdist(requirement, work):
    """Unpack a source distribution. pip needs torch and setuptools to read its metadata; nothing is built."""
    target = work / requirement.replace("==", "-")
    if not target.exists():
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-build-isolation", "-d", target]
        only_source = ["--no-binary", requirement.partition("==")[0], requirement]
        subprocess.run(download + only_source, check=True, env=os.environ | {"MINFERENCE_SKIP_CUDA_BUILD": "TRUE"})
        with tarfile.open(next(target.glob("*.tar.gz"))) as archive:
            archive.extractall(target, filter="data")
    return next(path for path in target.iterdir() if path.is_dir())


def record(case, folder):
    """Run the scenarios that the old release can run, and save their results."""
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    model, results = case.create(folder) or case.load(folder), {}
    for scenario in case.scenarios:
        try:
            results[scenario.__name__] = scenario(model)
        except Exception as error:
            if scenario in case.required:
                raise
            print(f"{case.name}: the old release cannot run {scenario.__name__}: {error!r:.100}", file=sys.stderr)
    torch.save(results, folder / "results.pt")
    return f"recorded {len(results)} scenarios"


def check(case, folder):
    import scenarios
    import torch

    model, recorded, faults, gaps = case.load(folder), torch.load(folder / "results.pt"), [], []
    for scenario in (scenario for scenario in case.scenarios if scenario.__name__ in recorded):
        try:
            got, right = scenario(model), recorded[scenario.__name__]
        except Exception as error:
            traceback.print_exc()
            faults.append(f"{scenario.__name__}: {error!r:.100}")
            continue
        faults += [f"{scenario.__name__}: {difference}" for difference in scenarios.differences(got, right)]
        gaps.append(scenarios.logit_gap(got, right))
    assert not faults, "; ".join(faults)
    return f"same in {len(recorded)} scenarios, logits within {max(gaps):.0e}"


def work_through(action, cases, work):
    """One process does every case for its release. The status is the number of failures."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = 0
    for case in cases:
        try:
            with torch.no_grad():
                outcome = action(case, work / case.name.replace("-", "_").replace(".", "_"))
        except Exception as error:
            traceback.print_exc()
            failures, outcome = failures + 1, f"FAILED {error!r:.600}"
        print(f"{case.name:<28} on {transformers.__version__:<8} {outcome}", flush=True)
    return min(failures, 100)


def compare(args, cases, work):
    sources = [fetch_sdist(requirement, work) for requirement in {case.sdist for case in cases} - {None}]

    def start(release, action, chosen, *launcher):
        path = [store.get(parse_release(release)).folder, HERE.parents[1], *sources, os.environ.get("PYTHONPATH")]
        environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path))), "PYTHONWARNINGS": "ignore"}
        environment |= {"HF_MODULES_CACHE": str(work / "modules" / release), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, *launcher, __file__, "--table", args.table, "--work", work, "--action", action]
        return subprocess.call([*command, *(case.name for case in chosen)], env=os.environ | environment)

    failures = 0
    for release in sorted({case.release for case in cases}) if not args.recorded else ():
        failures += abs(start(release, "record", [case for case in cases if case.release == release]))
    for release in args.on:
        failures += abs(start(release, "check", cases, "-m", "kvcompat", "run"))
    print(f"{failures} failures")
    return int(failures > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries of the table; all by default")
    parser.add_argument("--on", nargs="*", default=["4.57", "latest"], help="the releases to check")
    parser.add_argument("--quick", action="store_true", help="only the entries marked quick")
    parser.add_argument("--table", default="old_code", help="the module that holds TABLE")
    parser.add_argument("--work", type=Path, help="keep the code, models and results here")
    parser.add_argument("--recorded", action="store_true", help="use the results that --work holds")
    parser.add_argument("--action", choices=["record", "check"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    table = {case.name: case for case in importlib.import_module(args.table).TABLE}
    if unknown := set(args.names) - set(table):
        parser.error(f"{', '.join(sorted(unknown))} not among {', '.join(table)}")
    cases = [table[name] for name in args.names or table if table[name].quick or not args.quick]
    if args.action:
        return work_through({"record": record, "check": check}[args.action], cases, args.work)
    with tempfile.TemporaryDirectory() as temporary:
        return compare(args, cases, (args.work or Path(temporary)).resolve())


if __name__ == "__main__":
    sys.exit(main())
