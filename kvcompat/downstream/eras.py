"""Which conventions a model follows."""

import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PretrainedConfig, PreTrainedModel

from kvcompat.downstream.functions import Traits, defined_by_third_party, enclosed, is_third_party_class, traits

_CACHE_OBJECT_SIGNS = {"Cache", "DynamicCache", "from_legacy_cache", "get_seq_length", "get_usable_length"}
_PREPARE = "prepare_inputs_for_generation"
_UPDATE = "_update_model_kwargs_for_generation"
_uses_cache_objects: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def is_old_config(cls: type) -> bool:
    """Whether a config class stands directly on `PretrainedConfig` and sets its fields as before 5.0."""
    init = traits(vars(cls).get("__init__"))
    modern = "rope_parameters" in {*init.parameters, *init.names}
    return PretrainedConfig in cls.__bases__ and is_third_party_class(cls) and init.is_third_party and not modern


def is_old_model(cls: Any) -> bool:
    """Whether a model class has code of its own that shows no sign of being written for 5.0 or later."""
    if not defined_by_third_party(cls, "forward") or "cache" in traits(cls.forward).parameters:
        return False
    for base in filter(is_third_party_class, cls.__mro__):
        imported = getattr(getattr(sys.modules.get(base.__module__), "init", None), "__name__", None)
        if isinstance(vars(base).get("_tied_weights_keys"), dict) or imported == "transformers.initialization":
            return False
    return True


def cache_name(model: Any) -> str:
    """The name under which an old model takes its cache and returns it."""
    parameters = traits(model.forward).parameters
    return next(
        (name for name in ("past_key_values", "cache_params", "state") if name in parameters), "past_key_values"
    )


def uses_cache_objects(model: Any) -> bool:
    """False for a model that knows its cache as tuples of tensors only."""
    if model not in _uses_cache_objects:
        forwards = (traits(module.forward) for module in model.modules())
        shipped = [
            base for base in type(model).__mro__ if not is_third_party_class(base) and base is not PreTrainedModel
        ]
        inherited = (traits(vars(base).get("forward")) for base in shipped)
        _uses_cache_objects[model] = any(
            forward.names & _CACHE_OBJECT_SIGNS or {"update", "layer_idx"} <= forward.names
            for forward in (*forwards, *inherited)
        )
    return _uses_cache_objects[model]


def own_input_preparation(model: Any) -> Traits | None:
    """The old function that picks each step's tokens and positions, or None if transformers does that."""
    for function in _preparers(model):
        found = traits(function)
        if not found.is_third_party or {"next_sequence_length", "cache"} & set(found.parameters):
            return None
        if not _hands_over(function, _PREPARE):
            return found
    return None


def prepares_from_tuples(model: Any) -> bool:
    """Whether a shipped model has an old `prepare_inputs_for_generation` with a branch for tuples.

    Up to 4.41 a model that got no cache returned tuples, so that is the branch which such code was tested with.
    """
    own = own_input_preparation(model)
    if own is None or any(traits(each.forward).is_third_party for each in (model, model.base_model)):
        return False
    return "isinstance" in own.names or "past_key_values" in own.indexed


def advances_only_the_mask(model: Any) -> bool:
    """Whether an old `_update_model_kwargs_for_generation` leaves `position_ids` to be derived at each step."""
    update = getattr(model, _UPDATE)
    return traits(update).is_third_party and not _hands_over(update, _UPDATE)


def _hands_over(function: Any, method: str) -> bool:
    """Whether an override calls another version of the method."""
    called = (*traits(function).names, *(getattr(inner, "__name__", "") for inner in enclosed(function)))
    return any(method in name for name in called)


def _preparers(model: Any) -> Iterator[Any]:
    """The functions that a call passes through, if each hands over to its base class or to an inner model."""
    inner = [child for child in model.children() if isinstance(child, PreTrainedModel) and child.can_generate()]
    for owner in (model, *type(model).__mro__):
        if _PREPARE in vars(owner):
            function = vars(owner)[_PREPARE]
            if owner is model and not traits(function).is_third_party:
                continue
            yield function
            if owner is not model and inner and "super" not in traits(function).names:
                yield from _preparers(inner[0])
