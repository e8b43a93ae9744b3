"""A built-in rotary embedding that is built, or applied, with its old arguments."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import Module, last_name
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule

OLD_SETTINGS = {"dim", "max_position_embeddings", "base"}


def check(module: Module, caches: Caches) -> Iterator[Break]:
    for call in module.nodes(ast.Call):
        origin = module.resolve(call.func)
        if not origin.startswith("transformers.models.") or "Vision" in origin:
            continue
        keywords = {keyword.arg for keyword in call.keywords}
        if origin.endswith("RotaryEmbedding") and (keywords & OLD_SETTINGS or len(call.args) > 2):
            message = "a rotary embedding is built from a config only"
            yield Break(call, message, since("4.48"), f"pass the config, or {INSTALL}", restored=True)
        has_positions = "position_ids" in keywords or any("position" in last_name(arg) for arg in call.args[4:5])
        if origin.endswith(".apply_rotary_pos_emb") and has_positions:
            yield Break(call, "apply_rotary_pos_emb no longer takes position_ids", since("5.0"), INSTALL, restored=True)


RULE = Rule("KV308", "rotary-call", check)
