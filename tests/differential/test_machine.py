"""A seeded part of the differential state machine. `nox -s differential` runs it at length."""

from collections import Counter

import pytest
from harness import full
from machine import run_episode

pytestmark = full


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_no_call_differs_from_the_uncached_model(first):
    counts = sum(map(run_episode, range(first, first + 10)), Counter())
    assert counts["calls"] == 300 and counts["reusing"] > 0


@pytest.mark.slow
def test_nor_does_a_compiled_one():
    assert run_episode(0, compiles=True)["calls"] == 8


@pytest.mark.slow
def test_nor_one_that_is_replayed(replayed):
    assert all(run_episode(seed, fast=True)["calls"] for seed in range(30, 36))
    assert replayed.replays > 0


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("target", ["cuda-float32"], indirect=True)
def test_nor_one_on_a_gpu(target, fast):
    assert all(run_episode(seed, device=target.device, fast=fast)["calls"] for seed in range(40))
