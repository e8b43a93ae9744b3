"""Compare a cache with the uncached forward pass."""
