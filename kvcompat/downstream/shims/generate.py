"""`generate` for models that speak its old protocol."""

from functools import cache
from operator import attrgetter
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from kvcompat.downstream.functions import defined_by_third_party, is_third_party_class, traits
from kvcompat.downstream.generation_steps import OldSteps
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.tuples import uncarried

_OVERRIDDEN = ("prepare_inputs_for_generation", "_prepare_cache_for_generation", "_update_model_kwargs_for_generation")
_TRANSLATED = (
    *_OVERRIDDEN,
    "_get_initial_cache_position",
    "_prepare_model_inputs",
    "_prepare_position_ids_for_generation",
    "_prepare_special_tokens",
    "_reorder_cache",
    "_valid_auto_compile_criteria",
    "_validate_model_kwargs",
)


def generation_mixin(patches: Patches) -> None:
    """Models that generate inherit `GenerationMixin`, as they did through `PreTrainedModel`."""

    def visit(cls: type) -> None:
        generates = any(defined_by_third_party(cls, name) for name in ("prepare_inputs_for_generation", "generate"))
        if is_third_party_class(cls) and generates and not issubclass(cls, GenerationMixin):
            patches.rebase(cls, *cls.__bases__, GenerationMixin)

    patches.each_subclass(PreTrainedModel, visit)


def old_protocol(patches: Patches) -> None:
    """`generate` gives an old model the cache, mask and positions that it was written for, under the old names."""
    patches.wrap(GenerationMixin, "generate", _generate)


def _generate(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    cls: Any = type(model)
    functions = [traits(getattr(owner, name, None)) for name in ("forward", *_OVERRIDDEN) for owner in (model, cls)]
    is_old = any(function.is_third_party and "cache" not in function.parameters for function in functions)
    inner = traits(vars(model.base_model).get("forward"))
    edits_cache = inner.is_third_party and "past_key_values" in inner.names  # a wrapper, which may hand back tuples
    if not (is_old or edits_cache) or "_old_steps" in vars(cls):
        return original(model, *args, **kwargs)
    _follow_config(model)
    # `generate` runs on a second object with the same attributes, so that threads can share the model.
    view: Any = object.__new__(_view_class(cls))
    object.__setattr__(view, "__dict__", vars(model))
    steps = OldSteps(model)
    object.__setattr__(view, "_old_steps", steps)
    if steps.name in kwargs:
        kwargs[steps.key] = kwargs.pop(steps.name)
    result = original(view, *args, **kwargs)
    if isinstance(result, dict) and steps.key in result and not steps.is_assistant:
        result[steps.key] = uncarried(result[steps.key])
    return result


def _follow_config(model: Any) -> None:
    """Generation settings that were put on an old config count, unless the model came with settings of its own."""
    settings, defaults = model.generation_config, getattr(model.config, "_generation_defaults", {})
    if getattr(settings, "_from_model_config", False):
        for name in defaults.keys() & vars(model.config).keys():
            value = getattr(model.config, name)
            if value != defaults[name] and getattr(settings, name, None) in (None, defaults[name]):
                setattr(settings, name, value)


@cache
def _view_class(cls: type) -> type:
    """Properties, unlike methods, also win over the functions that old code sets on a model instance."""
    members = {name: property(attrgetter(f"_old_steps.{name}")) for name in (*_TRANSLATED, "__call__")}
    return type(cls.__name__, (cls,), {**members, "__slots__": ("_old_steps",), "__module__": cls.__module__})
