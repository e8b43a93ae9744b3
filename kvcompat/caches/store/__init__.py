"""`PrefixStore`: a radix tree of the prefixes that requests have computed, in memory and on disk."""
