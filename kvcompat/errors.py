"""The one exception of the package."""


class CacheError(ValueError):
    """A refusal. The message names the cause and the fix, and the refused call has changed nothing."""
