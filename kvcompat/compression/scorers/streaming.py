"""StreamingLLM (Xiao et al. 2023, arXiv:2309.17453): the first few tokens, and the most recent."""

from torch import Tensor

from kvcompat.compression.evidence import Evidence, protect

SINKS = 4


def score(evidence: Evidence) -> Tensor:
    return protect(evidence.positions.float(), evidence, first=SINKS)
