"""`crop(length)`, which now takes the negative number of tokens to remove."""

import ast
import re
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
    constant,
    last_name,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import Break, Rule, cache_break

LENGTH = re.compile(r"len(gth)?($|_)")


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for method in module.attributes["crop"]:
        call = module.parents[method]
        if not (isinstance(call, ast.Call) and module.uses_transformers and caches.may_be_stock(method.value)):
            continue
        if [keyword.arg for keyword in call.keywords] == ["max_length"]:
            yield cache_break(call, "crop no longer takes max_length", since("5.15"), caches)
        elif len(call.args) == 1:
            length = constant(call.args[0])
            if length == 0:
                message = "crop(0) no longer empties the cache"
                yield Break(
                    call, message, since("5.14"), "make a new cache, or call truncate(0) on kvcompat's", silent=True
                )
            elif isinstance(length, int) or LENGTH.search(last_name(call.args[0])):
                yield cache_break(call, "crop refuses a positive length", since("5.20"), caches)


RULE = Rule("KV205", "cache-crop", check)
