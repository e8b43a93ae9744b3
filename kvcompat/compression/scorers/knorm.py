"""Key norm (Devoto et al. 2024, arXiv:2406.11430): keys with a small L2 norm get the most attention."""

from torch import Tensor

from kvcompat.compression.evidence import Evidence


def score(evidence: Evidence) -> Tensor:
    norms: Tensor = evidence.keys.float().norm(dim=2)
    return -norms
