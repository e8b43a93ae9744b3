"""PyramidKV (Cai et al. 2024, arXiv:2406.02069): SnapKV's scores, with a budget that shrinks from layer to layer."""

from kvcompat.compression.scorers.snapkv import WINDOW, score

__all__ = ["ALLOCATION", "WINDOW", "score"]

ALLOCATION = "pyramid"
