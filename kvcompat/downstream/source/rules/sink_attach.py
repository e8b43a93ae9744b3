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
    calls = [(call, library_name(module.resolve(call.func), "kvcompat")) for call in module.nodes(ast.Call)]
    if all(name != "attach" for _, name in calls):
        for call, name in calls:
            if name == "SinkCache":
                message = "kvcompat's SinkCache needs an attached model, and this file attaches none"
                yield Break(call, message, since("4.36"), "call kvcompat.attach(model) before the model uses the cache")


RULE = Rule("KV206", "sink-attach", check)
