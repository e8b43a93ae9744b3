"""Estimates with 95% confidence intervals."""

import math
import random
from collections.abc import Sequence
from statistics import NormalDist, quantiles
from typing import NamedTuple

RESAMPLES = 2000
MIN_DOCUMENTS = 4
"""With fewer, a bootstrap says too little to be shown."""


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None


def proportion(successes: int, trials: int) -> Estimate:
    """With Wilson's score interval."""
    z = NormalDist().inv_cdf(0.975)
    centre, spread = successes + z**2 / 2, z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    low, high = max((centre - spread) / (trials + z**2), 0), min((centre + spread) / (trials + z**2), 1)
    return Estimate(successes / trials, (low, high))


def quotient(above: Sequence[float], below: Sequence[float]) -> Estimate | None:
    """`sum(above) / sum(below)`, with a percentile bootstrap over the documents, for which both have an item each."""
    if not sum(below):
        return None
    chance, pairs = random.Random(0), list(zip(above, below, strict=True))
    draws = (zip(*chance.choices(pairs, k=len(pairs)), strict=True) for _ in range(RESAMPLES))
    cuts = quantiles([sum(top) / sum(bottom) for top, bottom in draws if sum(bottom)], n=40)
    return Estimate(sum(above) / sum(below), (cuts[0], cuts[-1]) if len(pairs) >= MIN_DOCUMENTS else None)
