"""A method that models no longer inherit."""

import ast
from collections.abc import Iterator

from kvcompat.downstream.source.caches import Caches
from kvcompat.downstream.source.module import (
    Module,
)
from kvcompat.downstream.source.releases import since
from kvcompat.downstream.source.restored import is_restored
from kvcompat.downstream.source.rules.rule import INSTALL, Break, Rule

METHODS = {
    **dict.fromkeys(("greedy_search", "beam_sample", "group_beam_search", "constrained_beam_search"), since("4.41")),
    "_get_logits_warper": since("4.45"),
    "_extract_past_from_model_output": since("4.49"),
    "_validate_model_class": since("4.52"),
    "_update_causal_mask": since("4.53"),
    **dict.fromkeys(
        ("_autoset_attn_implementation", "_check_and_enable_flash_attn_2", "_check_and_enable_sdpa"), since("4.54")
    ),
    **dict.fromkeys(("get_head_mask", "_convert_head_mask_to_5d", "_tie_or_clone_weights"), since("5.0")),
    "_get_initial_cache_position": since("5.4"),
    **dict.fromkeys(("get_extended_attention_mask", "invert_attention_mask"), since("5.17")),
}


def check(module: Module, caches: Caches) -> Iterator[Break]:
    if not module.uses_transformers:
        return
    for name, releases in METHODS.items():
        for node in module.attributes[name]:
            # A file's own definition serves, unless it is the override that calls `super()`.
            is_own = name in module.defined and not isinstance(node.value, ast.Call)
            if isinstance(node.ctx, ast.Load) and not is_own and not module.resolve(node):
                restored = is_restored(f"transformers.PreTrainedModel.{name}")
                remedy = INSTALL if restored else "define it on the model, after the last release that has it"
                yield Break(node, f"models no longer have {name}", releases, remedy, restored=restored)


RULE = Rule("KV303", "model-method", check)
