"""The public classes. Each holds a `CacheState`, which has its layers, and a `Policy`, which says how they behave."""
