"""The optional packages that a release imports if it finds them, and that can be too new for it."""

import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

from kvcompat.downstream.releases import store
from kvcompat.downstream.releases.store import Fetched
from kvcompat.downstream.releases.versions import Wanted, parse_companion
from kvcompat.errors import CacheError

# For the releases before the first version, the last version of the package that works with them.
LAST_FITTING = {
    "accelerate": {"4.40": "0.27.2"},
    "peft": {"4.44": "0.12.0", "4.52": "0.17.1"},
}


def companions_of(release: Fetched, chosen: Sequence[Wanted] = ()) -> tuple[Fetched, ...]:
    """The packages that the user chose, and an older version of each installed one that the release cannot use."""
    found = {wanted.name: store.get(wanted) for wanted in chosen}
    for name in sorted(LAST_FITTING.keys() - found.keys()):
        last = next((last for end, last in LAST_FITTING[name].items() if Version(release.version) < Version(end)), None)
        installed = next(iter(metadata.distributions(name=name)), None) if last else None
        if last and installed and Version(installed.version) > Version(last):
            try:
                found[name] = store.get(parse_companion(f"{name}=={last}"))
            except CacheError:  # most programs never import it
                message = f"{name} {installed.version} may be too new for transformers {release.version}"
                print(f"kvcompat: {message}, and {name} {last} could not be fetched", file=sys.stderr)
    return tuple(sorted(found.values()))


def hub_kernels_folder() -> Path | None:
    """Where `import kernels` leads, if to Hugging Face's package. Many projects have a folder of that name."""
    spec = find_spec("kernels")
    folder = Path(spec.origin).parents[1] if spec is not None and spec.origin else None
    return folder if folder is not None and any(folder.glob("kernels-*.dist-info")) else None
