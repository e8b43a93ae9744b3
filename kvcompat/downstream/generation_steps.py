"""The points where `generate` calls into a model, translated for a model that speaks the old protocol."""

from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import cache_utils

from kvcompat.adapters.models import generate_keyword
from kvcompat.downstream import cache_choice as choice
from kvcompat.downstream import eras
from kvcompat.downstream.functions import defined_by_third_party, traits
from kvcompat.downstream.tuples import (
    Carrier,
    carried,
    is_tuple_cache,
    require_standard_layout,
    returned_cache,
    to_tuples,
    uncarried,
)
from kvcompat.errors import CacheError

Kwargs = dict[str, Any]
_STEP_HINTS = ("next_sequence_length", "is_first_iteration")
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")


def _renamed(kwargs: Kwargs, old: str, new: str) -> Kwargs:
    return {new if key == old else key: value for key, value in kwargs.items()}


def _call_with_accepted(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{key: value for key, value in kwargs.items() if traits(function).takes(key)})


def advance_positions(model_kwargs: Kwargs, new: int) -> None:
    """Make `cache_position` that of the next step."""
    last = model_kwargs["cache_position"]
    following = last[-1] + 1 + torch.arange(new, device=last.device)
    uncached = model_kwargs.get("use_cache") is False
    model_kwargs["cache_position"] = torch.cat([last, following]) if uncached else following[-1:]


def derive_positions(model: Any, kwargs: Kwargs) -> None:
    """Add the `position_ids` that follow from the mask."""
    mask = None if model.config.is_encoder_decoder else kwargs.get("attention_mask")
    takes_positions = "position_ids" in traits(model.forward).parameters
    if takes_positions and kwargs.get("position_ids") is None and mask is not None and mask.ndim == 2:
        kwargs["position_ids"] = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)


class OldSteps:
    """One call of `generate`. `key` is the release's name for the cache, and `name` is the model's."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = eras.cache_name(model)
        self.key = generate_keyword(self.name)
        self.own_preparation = eras.own_input_preparation(model)
        self.positions_from_mask = not self.own_preparation and eras.advances_only_the_mask(model)
        self.cache_position: torch.Tensor | None = None
        self.is_assistant = self.rolls_back = False
        self.lends_tuples = False  # the model needs a cache object, and `own_preparation` used to get tuples
        self.prompt_ids = 0  # how many of `input_ids` the `inputs_embeds` stand for
        # `generate` reads the signature of this one
        self.prepare_inputs_for_generation = update_wrapper(partial(self._prepare), model.prepare_inputs_for_generation)

    def _validate_model_kwargs(self, model_kwargs: Kwargs) -> None:
        if self.name in traits(self.model.forward).parameters or not traits(self.model.forward).is_third_party:
            model_kwargs.pop(self.key, None)
        self.model._validate_model_kwargs(_renamed(model_kwargs, self.key, self.name))

    def _prepare_model_inputs(self, *args: Any, **kwargs: Any) -> Any:
        self.inputs = self.model._prepare_model_inputs(*args, **kwargs)
        return self.inputs

    def _prepare_special_tokens(self, config: Any, *args: Any, **kwargs: Any) -> None:
        """An encoder that was given no mask used to get one that hides the padding."""
        self.model._prepare_special_tokens(config, *args, **kwargs)
        (inputs, _, given), infer = self.inputs, self.model._prepare_attention_mask_for_generation
        unmasked = given.get("attention_mask") is None and "encoder_outputs" not in given
        takes_mask = "attention_mask" in traits(self.model.forward).parameters
        if (
            self.model.config.is_encoder_decoder
            and unmasked
            and takes_mask
            and traits(infer).takes("generation_config")
        ):
            given["attention_mask"] = infer(inputs, config, given)

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        """Old forwards were not written to be compiled."""
        return not traits(self.model.forward).is_third_party and bool(self.model._valid_auto_compile_criteria(*args))

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        """Old code takes `position_ids` for the user's, and does not cut them to the step's tokens."""
        withheld = self.own_preparation or self.positions_from_mask
        return None if withheld else self.model._prepare_position_ids_for_generation(*args, **kwargs)

    def _prepare_cache_for_generation(self, config: Any, model_kwargs: Kwargs, *args: Any, **kwargs: Any) -> None:
        if model_kwargs.get("position_ids") is None:
            model_kwargs.pop("position_ids", None)
        mode, rows, length, *_ = *args, *kwargs.values()  # the first used to be the assistant model
        if model_kwargs.get("attention_mask") is None and getattr(config, "_mask_length", None):
            shape = (rows * max(config.num_beams, config.num_return_sequences), config._mask_length)
            model_kwargs["attention_mask"] = torch.ones(shape, dtype=torch.long, device=self.model.device)
        self.is_assistant = bool(getattr(config, "is_assistant", False))
        drafts = isinstance(mode, torch.nn.Module) or getattr(config, "prompt_lookup_num_tokens", None)
        self.rolls_back = self.is_assistant or mode == "assisted_generation" or bool(drafts)

        prepare, given = self.model._prepare_cache_for_generation, model_kwargs.get(self.key)
        expects_one = self.name == "past_key_values" and choice.expects_cache(self.model, config, self.own_preparation)
        self.lends_tuples = given is None and not expects_one and eras.prepares_from_tuples(self.model)
        choice.fit(given, self.model)
        if traits(prepare).is_third_party:
            if "device" in traits(prepare).parameters:
                args, kwargs = (None, rows, length, self.model.device), {}
            model_kwargs.update({self.name: model_kwargs.pop(self.key)} if self.key in model_kwargs else {})
            prepare(config, model_kwargs, *args, **kwargs)
            model_kwargs.update({self.key: model_kwargs.pop(self.name)} if self.name in model_kwargs else {})
        elif given is None and config.use_cache is not False and choice.expects_static_cache(self.model, config):
            batch = rows * max(config.num_beams, config.num_return_sequences)
            model_kwargs[self.key] = choice.static_class(self.model)(self.model.config, batch, length + 1)
        elif isinstance(given, cache_utils.Cache) or (given is None and expects_one):
            prepare(config, model_kwargs, *args, **kwargs)
            made = model_kwargs.get(self.key) if given is None else None
            plain = type(made) is cache_utils.DynamicCache and not getattr(made, "offloading", False)
            if plain and choice.slides_by_itself(self.model):
                model_kwargs[self.key] = cache_utils.DynamicCache()
        needs_one = self.rolls_back and hasattr(cache_utils.Cache, "activate_past_recording")
        if self.name == "past_key_values" and (model_kwargs.get(self.key) is not None or needs_one):
            past = model_kwargs.get(self.key)
            model_kwargs[self.key] = Carrier() if past is None else carried(past)

    def _get_initial_cache_position(self, *args: Any, **kwargs: Any) -> Any:
        """Up to 4.51 it took the tokens, and not their number."""
        first = self.model._get_initial_cache_position
        if len(args) != 3 or not traits(first).is_third_party or len(traits(first).parameters) != 2:
            return first(*args, **kwargs)
        length, device, model_kwargs = args
        model_kwargs.update(first(torch.zeros(1, length, dtype=torch.long, device=device), model_kwargs))
        return model_kwargs

    def _prepare(self, input_ids: torch.Tensor, **kwargs: Any) -> Kwargs:
        prepare, given = self.model.prepare_inputs_for_generation, kwargs.pop(self.key, None)
        past = uncarried(given)
        as_tuples = isinstance(past, cache_utils.Cache) and not eras.uses_cache_objects(self.model)
        lent = past.to_legacy_cache() if self.lends_tuples and type(past) is cache_utils.DynamicCache else None
        # Without a cache every token is fed again, unless old code decides that: it may keep its state in the model.
        if past is None and "next_sequence_length" in kwargs and not self.own_preparation:
            kwargs["next_sequence_length"] = None
        wants_positions = self.name == "past_key_values" or "cache_position" in traits(prepare).parameters
        if kwargs.get("cache_position") is None and wants_positions:
            kwargs["cache_position"] = self._positions(input_ids, kwargs)
        elif kwargs.get("cache_position") is not None and kwargs.get("next_sequence_length"):  # 5.3 lists every token
            kwargs["cache_position"] = kwargs["cache_position"][-kwargs["next_sequence_length"] :]
        self.cache_position = kwargs.get("cache_position")
        if self.positions_from_mask:
            derive_positions(self.model, kwargs)
        if past is not None or self.name in traits(prepare).parameters:
            kwargs[self.name] = to_tuples(past) if as_tuples else lent or past
        reached = (traits(prepare), traits(type(self.model).prepare_inputs_for_generation))
        if all(not each.is_third_party or "cache" in each.parameters for each in reached):
            kwargs = _renamed(kwargs, self.name, self.key)
        inputs = dict(_call_with_accepted(prepare, input_ids, **kwargs))
        if self.name not in inputs:
            inputs = _renamed(inputs, self.key, self.name)
        elif self.key != self.name:
            inputs.pop(self.key, None)
        if as_tuples or (lent and inputs.get(self.name) is lent):
            inputs[self.name] = past
        elif self.lends_tuples and past is None and inputs.get("use_cache"):
            inputs[self.name] = cache_utils.DynamicCache()  # without sliding layers, which tuples cannot express
        for name in _EXTRA_OUTPUTS:  # `generate` used to pass them to `forward` itself
            if kwargs.get(name) and traits(self.model.forward).takes(name):
                inputs[name] = True
        if not self.own_preparation and "cache_position" not in traits(self.model.forward).parameters:
            inputs.pop("cache_position", None)
        return {key: value for key, value in inputs.items() if key not in _STEP_HINTS}

    def _positions(self, input_ids: torch.Tensor, kwargs: Kwargs) -> torch.Tensor:
        """The `cache_position` of this step."""
        decoder = "decoder_" if self.model.config.is_encoder_decoder else ""
        embeds, mask = kwargs.get(f"{decoder}inputs_embeds"), kwargs.get(f"{decoder}attention_mask")
        given = input_ids.shape[1]
        if embeds is not None:
            self.prompt_ids = given if self.cache_position is None else self.prompt_ids
            given += embeds.shape[1] - self.prompt_ids
        total = mask.shape[1] if mask is not None and mask.ndim == 2 else given
        new = max(kwargs.get("next_sequence_length") or given, 1)  # a cache with a learnt prefix outgrows the tokens
        return torch.arange(total - new, total, device=input_ids.device)

    def __call__(self, **inputs: Any) -> Any:
        if not traits(self.model.forward).is_third_party and type(inputs.get(self.name)) not in (tuple, list):
            inputs = _renamed(inputs, self.name, self.key)
        outputs = self.model(**inputs)
        past = outputs.get(self.name)
        if self.rolls_back and past is not None:
            if type(past) in (tuple, list) and self.cache_position is not None:
                tokens = int(self.cache_position[-1]) + 1
                require_standard_layout(past, self.model, len(outputs.logits), tokens, "take back drafted tokens")
            outputs[self.name] = outputs[self.key] = carried(past)
        return outputs

    def _update_model_kwargs_for_generation(self, outputs: Any, model_kwargs: Kwargs, **options: Any) -> Kwargs:
        update = self.model._update_model_kwargs_for_generation
        tracked: Any = model_kwargs.get("cache_position")
        if traits(update).is_third_party:
            old_kwargs = {"cache_position": self.cache_position, **_renamed(model_kwargs, self.key, self.name)}
            model_kwargs = _renamed(_call_with_accepted(update, outputs, old_kwargs, **options), self.name, self.key)
            if tracked is None:
                model_kwargs.pop("cache_position", None)
            elif model_kwargs.get("cache_position") is tracked:
                advance_positions(model_kwargs, options.get("num_new_tokens", 1))
        else:
            model_kwargs = update(outputs, model_kwargs, **options)
        past = returned_cache(outputs, self.name)
        if past is not None and (model_kwargs.get(self.key) is None or not traits(update).is_third_party):
            model_kwargs[self.key] = past
        stale = past is None and isinstance(model_kwargs.get(self.key), Carrier)
        if model_kwargs.get(self.key) is None or stale:
            model_kwargs.pop(self.key, None)
        elif self.name == "past_key_values":
            model_kwargs[self.key] = carried(model_kwargs[self.key])
        return model_kwargs

    def _reorder_cache(self, past: Any, beams: torch.Tensor) -> Any:
        past, own = uncarried(past), defined_by_third_party(type(self.model), "_reorder_cache")
        if isinstance(past, cache_utils.Cache) or (not own and hasattr(past, "reorder_cache")):
            past.reorder_cache(beams)
            return past
        if own:
            return carried(self.model._reorder_cache(past, beams))
        if not is_tuple_cache(past) or len(past[0][0]) != len(beams):
            raise CacheError(f"{type(self.model).__name__} needs a `_reorder_cache` method for beam search")
        return Carrier(tuple(tuple(tensor[beams.to(tensor.device)] for tensor in layer) for layer in past))
