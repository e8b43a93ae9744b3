"""What a process does as it starts under `kvcompat run` or `compare`. Nothing heavy is imported until it is needed."""

import os
import sys
from types import ModuleType
from typing import Any

from kvcompat.downstream.environment_variables import RELEASE, SEED, TRACE
from kvcompat.downstream.import_hook import when_imported
from kvcompat.downstream.installer import install


def start() -> None:
    if os.environ.get(RELEASE):
        sys.meta_path.insert(0, _HideKernels(os.environ[RELEASE]))
    else:
        install()
    if os.environ.get(TRACE):
        seed = int(os.environ[SEED])
        when_imported("random", lambda random: random.seed(seed))
        when_imported("numpy.random", lambda random: random.seed(seed))
        when_imported("torch", lambda torch: torch.manual_seed(seed))
        when_imported("transformers", _record)
    report = sys.excepthook

    def report_with_advice(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        report(kind, error, traceback)
        if isinstance(error, Exception) and "transformers" in sys.modules and not os.environ.get(TRACE):
            from kvcompat.downstream.releases.advice import advice

            sys.stderr.write(advice(error, sys.orig_argv[1:], os.environ.get(RELEASE)))

    sys.excepthook = report_with_advice


def _record(transformers: ModuleType) -> None:
    from kvcompat.downstream.comparison.recorder import record

    record(os.environ[TRACE])


class _HideKernels:
    """Hides an installed `kernels` from the release. It looks as the release is imported, when `sys.path` is final."""

    def __init__(self, version: str) -> None:
        self._version = version

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> None:
        if name == "transformers":
            from kvcompat.downstream.releases.companions import hub_kernels_folder

            if (folder := hub_kernels_folder()) and folder.name != f"transformers-{self._version}":
                sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
