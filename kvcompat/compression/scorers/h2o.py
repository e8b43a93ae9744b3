"""H2O (Zhang et al. 2023, arXiv:2306.14048): half for the recent tokens, half for those most attended to so far."""

from torch import Tensor

from kvcompat.compression.evidence import Evidence, protect


def tally(evidence: Evidence) -> Tensor:
    return evidence.earlier + evidence.received()


def score(evidence: Evidence) -> Tensor:
    """`evidence.earlier` is the result of `tally`."""
    return protect(evidence.earlier, evidence, last=evidence.kept // 2)
