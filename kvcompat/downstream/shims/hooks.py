"""Forward hooks that read the cache from the keywords of an attention module or a decoder layer."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, cache_utils

from kvcompat.downstream.functions import is_third_party_class, traits
from kvcompat.downstream.patches import Patches

_NAMES = ("cache", "past_key_values", "past_key_value")
Kwargs = dict[str, Any]


def hook_keywords(patches: Patches) -> None:
    """A forward hook on a shipped layer finds `past_key_value`, `past_key_values` and `cache_position`."""

    def register(around: Any, original: Any, module: Any, hook: Any, **options: Any) -> Any:
        is_part = not isinstance(module, PreTrainedModel) and any(
            cls.__module__.startswith("transformers.models.") for cls in type(module).__mro__
        )
        is_theirs = traits(hook).is_third_party or (is_third_party_class(type(hook)) and not isinstance(hook, partial))
        wrapped = options.get("with_kwargs") and is_part and is_theirs
        return original(module, partial(around, hook) if wrapped else hook, **options)

    patches.wrap(torch.nn.Module, "register_forward_pre_hook", partial(register, _before))
    patches.wrap(torch.nn.Module, "register_forward_hook", partial(register, _after))


def _old_keywords(module: Any, args: tuple[Any, ...], kwargs: Kwargs, is_updated: bool) -> Kwargs:
    """Those that the call lacks."""
    name, hidden = (
        next((name for name in _NAMES if name in kwargs), None),
        args[0] if args else kwargs.get("hidden_states"),
    )
    if name is None:
        return {}
    cache, old = kwargs[name], dict.fromkeys(_NAMES[1:], kwargs[name])
    index = getattr(getattr(module, "self_attn", module), "layer_idx", None)
    if isinstance(hidden, torch.Tensor) and index is not None:
        new = hidden.shape[1]
        seen = cache.get_seq_length(index) - new * is_updated if isinstance(cache, cache_utils.Cache) else 0
        old["cache_position"] = torch.arange(new, device=hidden.device) + seen
    return {key: value for key, value in old.items() if key not in kwargs}


def _after(hook: Any, module: Any, args: tuple[Any, ...], kwargs: Kwargs, *output: Any) -> Any:
    # In place, so that a later hook gets the positions from before this one has cut the cache.
    kwargs.update(_old_keywords(module, args, kwargs, is_updated=True))
    return hook(module, args, kwargs, *output)


def _before(hook: Any, module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> tuple[tuple[Any, ...], Kwargs]:
    added = _old_keywords(module, args, kwargs, is_updated=False)
    shown = kwargs | added
    args, shown = hook(module, args, shown) or (args, shown)
    passed = {key: value for key, value in shown.items() if key not in added}
    for name in _NAMES:
        if name in added and shown.get(name) is not added[name]:  # the hook has put in another cache
            passed[next(each for each in _NAMES if each in kwargs)] = shown.get(name)
    return args, passed
