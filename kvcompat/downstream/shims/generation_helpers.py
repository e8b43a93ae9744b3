"""The methods of `GenerationMixin` that overrides and hand-written decoding loops call."""

import copy
import inspect
from typing import Any

import torch
import transformers
from transformers import GenerationMixin

from kvcompat.adapters.upstream import KEYWORD
from kvcompat.downstream import eras
from kvcompat.downstream.callers import calling_frame, takes_second_item, third_party_caller, values_unpacked
from kvcompat.downstream.generation_steps import advance_positions, derive_positions
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.tuples import carried, returned_cache

_OLD_ORDER = ("past_key_values", "attention_mask", "inputs_embeds", "cache_position")


def extract_past(patches: Patches) -> None:
    """`_extract_past_from_model_output` gives the cache, or its name and the cache to a caller that takes two."""
    patches.set(GenerationMixin, "_extract_past_from_model_output", _extract_past)


def _extract_past(model: Any, outputs: Any, standardize_cache_format: bool = False) -> Any:
    name, caller = eras.cache_name(model), calling_frame()
    past = returned_cache(outputs, name)
    return (name, past) if values_unpacked(caller) == 2 or takes_second_item(caller) else past


def first_positions(patches: Patches) -> None:
    """`_get_initial_cache_position` exists, and takes the tokens or their number."""
    patches.add(GenerationMixin, "_get_initial_cache_position", _first_positions)

    def first(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(ids := args[0], torch.Tensor) and ids.ndim == 2:
            return _first_positions(model, ids.shape[1], ids.device, *args[1:], **kwargs)
        return original(model, *args, **kwargs)

    patches.wrap(GenerationMixin, "_get_initial_cache_position", first)


def _first_positions(model: Any, seq_length: int, device: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    embeds = model_kwargs.get("decoder_inputs_embeds" if model.config.is_encoder_decoder else "inputs_embeds")
    past = carried(model_kwargs.get("past_key_values", model_kwargs.get("cache")))
    if model_kwargs.get("cache_position") is None:
        positions = torch.arange(seq_length if embeds is None else embeds.shape[1], device=device)
        model_kwargs["cache_position"] = positions[0 if past is None else int(past.get_seq_length()) :]
    return model_kwargs


def own_loops(patches: Patches) -> None:
    """`_update_model_kwargs_for_generation` hands on `past_key_values`, and `cache_position` if the caller has one."""
    patches.wrap(GenerationMixin, "_update_model_kwargs_for_generation", _next_step)


def _next_step(original: Any, model: Any, outputs: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
    if third_party_caller() is None or "cache" in model_kwargs:
        return original(model, outputs, model_kwargs, *args, **kwargs)
    options = {name: kwargs[name] for name in ("is_encoder_decoder", "num_new_tokens") if name in kwargs}
    positions = model_kwargs.get("cache_position")
    if positions is None:  # some releases insist on one
        model_kwargs["cache_position"] = torch.zeros(1, dtype=torch.long)
    # New releases extend `position_ids`. Old code that has any does that itself.
    own = "position_ids" in model_kwargs and eras.own_input_preparation(model)
    withheld = {"position_ids": model_kwargs.pop("position_ids")} if own else {}
    if len(args) > 1 and not isinstance(args[1], bool):  # a bool is `standardize_cache_format`
        options["num_new_tokens"] = args[1]
    updated = original(model, outputs, model_kwargs, *args[:1], **options)
    updated.update(withheld)
    if positions is None:
        del updated["cache_position"]
    else:
        updated["cache_position"] = positions
        advance_positions(updated, options.get("num_new_tokens", 1))
    updated.pop("cache", None)
    name = eras.cache_name(model)
    if (past := returned_cache(outputs, name)) is not None:
        updated[name] = past
    return updated


def logits_warpers(patches: Patches) -> None:
    """`_get_logits_warper` holds the sampling steps, and `_get_logits_processor` in its old form leaves them out."""
    patches.set(GenerationMixin, "_get_logits_warper", _warpers)
    patches.wrap(GenerationMixin, "_get_logits_processor", _processors)
    patches.wrap(GenerationMixin, "_get_stopping_criteria", _criteria)


def _with_defaults(model: Any, config: Any, device: Any, **changes: Any) -> Any:
    config = copy.deepcopy(config)
    defaults: dict[str, Any] = getattr(config, "_get_default_generation_params", dict)()
    vars(config).update({name: value for name, value in defaults.items() if getattr(config, name, None) is None})
    vars(config).update(changes)
    model._prepare_special_tokens(config, True, device=device)
    return config


def _warpers(model: Any, generation_config: Any, device: Any = None) -> Any:
    names = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "num_beams")
    sampling = {name: value for name in names if (value := getattr(generation_config, name, None)) is not None}
    device = device or model.device
    config = _with_defaults(model, transformers.GenerationConfig(), device, do_sample=True, **sampling)
    shipped = inspect.unwrap(GenerationMixin._get_logits_processor)
    return shipped(model, config, 0, None, None, transformers.LogitsProcessorList(), device=device)


def _processors(original: Any, model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    caller = third_party_caller()
    warps_apart = caller is not None and "_get_logits_warper" in caller.f_code.co_names
    if warps_apart or (caller is not None and not hasattr(generation_config, "_eos_token_tensor")):
        if len(args) < 5:
            kwargs.setdefault("device", model.device)
        changes = {"do_sample": False} if warps_apart else {}
        generation_config = _with_defaults(model, generation_config, model.device, **changes)
    return original(model, generation_config, *args, **kwargs)


def _criteria(original: Any, model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(generation_config, "_eos_token_tensor"):
        generation_config = _with_defaults(model, generation_config, model.device)
    return original(model, generation_config, *args, **kwargs)


def optional_positions(patches: Patches) -> None:
    """The inherited `prepare_inputs_for_generation` needs no `cache_position`."""

    def prepare(original: Any, model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if third_party_caller() is not None:
            kwargs.update(zip(_OLD_ORDER, args, strict=False))
            args = ()
            if kwargs.get("cache_position") is None:
                seen, new = _step(model, input_ids, kwargs)
                kwargs["cache_position"] = torch.arange(seen, seen + new, device=input_ids.device)
        return original(model, input_ids, *args, **kwargs)

    patches.wrap(GenerationMixin, "prepare_inputs_for_generation", prepare)


def inherited_preparation(patches: Patches) -> None:
    """The inherited `prepare_inputs_for_generation` cuts off the cached tokens and derives positions from the mask."""
    patches.wrap(GenerationMixin, "prepare_inputs_for_generation", _prepare)


class _Inputs(dict[str, Any]):
    """Model inputs in which `past_key_values` is a second name for `cache`."""

    def _key(self, key: Any) -> Any:
        return "cache" if key == "past_key_values" and super().__contains__("cache") else key

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(self._key(key))

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._key(key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(self._key(key), *default)


def _prepare(original: Any, model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    if args and not isinstance(args[0], int | None):  # the cache was the second parameter
        kwargs.update(zip(_OLD_ORDER, args, strict=False))
        args = ()
    if third_party_caller() is not None:
        derive_positions(model, kwargs)
        if not args and not {"next_sequence_length", "is_first_iteration"} & set(kwargs):
            seen, new = _step(model, input_ids, kwargs)  # `generate` now tells the method this, and old callers do not
            kwargs.update(is_first_iteration=seen == 0, next_sequence_length=new if seen else None)
    past = kwargs.get("past_key_values", kwargs.get("cache"))
    if type(past) not in (tuple, list):
        return _Inputs(original(model, input_ids, *args, **kwargs))
    kwargs.pop("past_key_values", None)
    return _Inputs(original(model, input_ids, *args, **{**kwargs, KEYWORD: carried(past)}), **{KEYWORD: past})


def _step(model: Any, input_ids: Any, kwargs: dict[str, Any]) -> tuple[int, int]:
    """How many tokens are cached, and how many are new."""
    past, positions = carried(kwargs.get("past_key_values")), kwargs.get("cache_position")
    seen = 0 if past is None else int(past.get_seq_length())
    if positions is not None:
        return seen, len(positions)
    wholes = () if model.config.is_encoder_decoder else (kwargs.get("attention_mask"), kwargs.get("inputs_embeds"))
    whole = next((each for each in wholes if each is not None and each.ndim < 4), input_ids)
    return seen, max(whole.shape[1] - seen, 1)
