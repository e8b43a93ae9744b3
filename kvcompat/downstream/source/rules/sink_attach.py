"""kvcompat's SinkCache, which works only with an attached model, in a file that attaches none."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    library_name,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import Break, Rule


def check(module: Module, caches: Caches) -> Iterator[Break]:
    calls = {call: module.resolve(call.func) for call in module.nodes(ast.Call)}
    ours = {library_name(origin, "kvcompat") for origin in calls.values()}
    if "attach" in ours:
        return
    for call, origin in calls.items():
        # After `install()`, the SinkCache of transformers is kvcompat's.
        if library_name(origin, "kvcompat") == "SinkCache" or (
            library_name(origin) == "SinkCache" and "install" in ours
        ):
            message = "kvcompat's SinkCache needs an attached model, and this file attaches none"
            yield Break(call, message, since("4.36"), "call kvcompat.attach(model) before the model uses the cache")


RULE = Rule("KV206", "sink-attach", check)
