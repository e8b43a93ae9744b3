"""The Numba backend. Importing `backend` needs Numba, and compiles the kernel or loads it from disk."""
