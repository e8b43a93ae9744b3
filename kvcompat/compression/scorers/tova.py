"""TOVA (Oren et al. 2024, arXiv:2401.06104): the newest token's attention, averaged over the heads of the layer."""

from torch import Tensor

from kvcompat.compression.evidence import Evidence, protect


def score(evidence: Evidence) -> Tensor:
    # Heads may hold different tokens in the same slot, so the average is taken by position.
    tokens, slots = evidence.positions.unique(return_inverse=True)  # type: ignore[no-untyped-call]
    weights = evidence.received()
    total = weights.new_zeros(len(tokens)).index_add_(0, slots.flatten(), weights.flatten())
    return protect(total[slots] / len(weights), evidence, last=1)
