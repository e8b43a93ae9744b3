"""SnapKV (Li et al. 2024, arXiv:2404.14469): what the last tokens attend to, pooled to keep neighbours together."""

from torch import Tensor
from torch.nn.functional import avg_pool1d

from kvcompat.compression.evidence import Evidence, protect

WINDOW = 32
KERNEL = 7


def score(evidence: Evidence) -> Tensor:
    votes = evidence.received().masked_fill(evidence.ranks()[1] < WINDOW, 0)
    return protect(avg_pool1d(votes, KERNEL, stride=1, padding=KERNEL // 2), evidence, last=WINDOW)
