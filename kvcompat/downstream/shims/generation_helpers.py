"""The methods of `GenerationMixin` that overrides and hand-written decoding loops call."""

import copy
import inspect
from typing import Any

import transformers
from transformers import GenerationMixin

from kvcompat.adapters.upstream import KEYWORD
from kvcompat.downstream.callers import calling_frame, foreign_caller, takes_second_item, values_unpacked
from kvcompat.downstream.functions import traits
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.tuples import carried


def extract_past(patches: Patches) -> None:
    """`_extract_past_from_model_output` gives the cache, or its name and the cache to a caller that takes two."""
    patches.set(GenerationMixin, "_extract_past_from_model_output", _extract_past)


def _extract_past(model: Any, outputs: Any, standardize_cache_format: bool = False) -> Any:
    found = next((n for n in ("past_key_values", "mems", "past_buckets_states", "cache_params") if n in outputs), None)
    past = None if found is None else outputs[found]
    caller = calling_frame()
    if values_unpacked(caller) == 2 or takes_second_item(caller):
        return "cache_params" if found == "cache_params" else "past_key_values", past
    return past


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
    caller = foreign_caller()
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
        kwargs.update(zip(("past_key_values", "attention_mask", "inputs_embeds", "cache_position"), args, strict=False))
        args = ()
    if foreign_caller() is not None:
        _derive_positions(model, kwargs)
        if not args and not {"next_sequence_length", "is_first_iteration"} & set(kwargs):
            _describe_step(model, input_ids, kwargs)
    past = kwargs.get("past_key_values", kwargs.get("cache"))
    if type(past) not in (tuple, list):
        return _Inputs(original(model, input_ids, *args, **kwargs))
    kwargs.pop("past_key_values", None)
    return _Inputs(original(model, input_ids, *args, **{**kwargs, KEYWORD: carried(past)}), **{KEYWORD: past})


def _describe_step(model: Any, input_ids: Any, kwargs: dict[str, Any]) -> None:
    """Add what `generate` now tells the method, and old callers do not."""
    past, positions = carried(kwargs.get("past_key_values")), kwargs.get("cache_position")
    mask = None if model.config.is_encoder_decoder else kwargs.get("attention_mask")
    seen = 0 if past is None else int(past.get_seq_length())
    kwargs["is_first_iteration"] = seen == 0
    if seen:
        total = input_ids.shape[1] if mask is None else mask.shape[-1]
        kwargs["next_sequence_length"] = max(total - seen, 1) if positions is None else len(positions)


def _derive_positions(model: Any, kwargs: dict[str, Any]) -> None:
    mask = None if model.config.is_encoder_decoder else kwargs.get("attention_mask")
    takes_positions = "position_ids" in traits(model.forward).parameters
    if takes_positions and kwargs.get("position_ids") is None and mask is not None and mask.ndim == 2:
        kwargs["position_ids"] = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)
