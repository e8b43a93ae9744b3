"""Each shim has a probe that passes with the shims and fails without that one, on the releases that it names."""

from contextlib import closing

import probes_of_caches
import probes_of_models
import probes_of_parts
import pytest
from relics import uninstalled  # noqa: F401

from kvcompat.adapters.release import within
from kvcompat.downstream.shims.registry import SHIMS, apply

PROBES = vars(probes_of_caches) | vars(probes_of_models) | vars(probes_of_parts)
NEEDED = [pytest.param(shim, id=shim.name) for shim in SHIMS if within(shim.since, shim.before)]


@pytest.mark.parametrize("shim", NEEDED)
def test_old_code_runs_with_the_shim(shim, tmp_path):
    with closing(apply(SHIMS)):
        PROBES[shim.name](tmp_path)


@pytest.mark.parametrize("shim", NEEDED)
def test_old_code_fails_without_the_shim(shim, tmp_path):
    probe, failures = PROBES[shim.name], (Exception, pytest.fail.Exception)
    with closing(apply(other for other in SHIMS if other is not shim)), pytest.raises(failures):
        probe(tmp_path)
