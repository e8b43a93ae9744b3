"""The command line and the environment of a Python process under `kvcompat run` or `compare`."""

import os
from collections.abc import Sequence
from pathlib import Path

from kvcompat.downstream.environment_variables import RELEASE
from kvcompat.downstream.releases.store import Fetched

_STARTUP = Path(__file__).resolve().parents[1] / "startup"


def environment(release: Fetched | None = None, companions: Sequence[Fetched] = ()) -> dict[str, str]:
    """For that release as it is, or for the installed one with the shims."""
    folders = [_STARTUP, *(each.folder for each in (*companions, release) if each), os.environ.get("PYTHONPATH")]
    changes = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))), RELEASE: ""}
    if release is not None:
        changes[RELEASE] = release.version
        if not (release.folder / "huggingface_hub" / "_pytest_plugin.py").exists():
            # pytest would look for the plugin of the installed hub in the old one.
            changes["PYTEST_ADDOPTS"] = f"-p no:huggingface_hub {os.environ.get('PYTEST_ADDOPTS', '')}"
    return {**os.environ, **changes}
