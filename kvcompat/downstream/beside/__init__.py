"""A second transformers in the process. Its modules have private names, such as `transformers_4_37_2.cache_utils`."""
