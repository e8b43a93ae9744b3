"""Find and rewrite uses of the old transformers API in source files. Nothing here imports torch or transformers."""
