"""KeyDiff (Park et al. 2025, arXiv:2504.15364): the keys that point furthest from their head's mean direction."""

from torch import Tensor
from torch.nn.functional import normalize

from kvcompat.compression.evidence import Evidence


def score(evidence: Evidence) -> Tensor:
    directions = normalize(evidence.keys.float(), dim=2) * (evidence.positions >= 0).unsqueeze(2)
    anchor = normalize(directions.sum(1), dim=1)
    return -(directions @ anchor.unsqueeze(2)).squeeze(2)
