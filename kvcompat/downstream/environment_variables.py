"""How `kvcompat run` and `compare` tell the processes that they start what to do."""

RELEASE = "KVCOMPAT_RUN_RELEASE"  # the version that PYTHONPATH selects; empty for the installed one with the shims
TRACE = "KVCOMPAT_RUN_TRACE"  # the folder in which to record the model calls
SEED = "KVCOMPAT_RUN_SEED"
