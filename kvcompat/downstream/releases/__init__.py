"""Releases of transformers other than the installed one: naming, fetching and running them. Imports none of them."""
