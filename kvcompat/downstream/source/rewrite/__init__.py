"""The edits, on libcst, which keeps every byte that an edit does not touch."""

from kvcompat.downstream.source.rewrite.edits import apply_edits
from kvcompat.downstream.source.rewrite.install_call import add_install, add_pin

__all__ = ["add_install", "add_pin", "apply_edits"]
