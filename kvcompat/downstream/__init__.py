"""Make code written for an old release of transformers run on new ones."""
