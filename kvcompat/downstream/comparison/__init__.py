"""`kvcompat compare`: each of two runs records its model calls, and the two records are read side by side."""
