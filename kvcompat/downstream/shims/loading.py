"""`from_pretrained` for old models, which compute their buffers in `__init__` and initialise weights in place."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils

from kvcompat.downstream import eras
from kvcompat.downstream.functions import is_third_party_class
from kvcompat.downstream.old_layers import no_init_weights
from kvcompat.downstream.patches import Patches


def constructed_state(patches: Patches) -> None:
    """What `__init__` computed and the checkpoint lacks, such as a rotary table, survives `from_pretrained`."""
    patches.wrap(PreTrainedModel, "get_init_context", _real_device)
    if hasattr(PreTrainedModel, "_move_missing_keys_from_meta_to_device"):
        patches.wrap(PreTrainedModel, "_move_missing_keys_from_meta_to_device", _keep_values)


def _real_device(original: Any, cls: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """Weights that are allocated and never written take address space, and no memory."""
    contexts = original(cls, *args, **kwargs)
    return [no_init_weights() if is_third_party_class(cls) and _is_meta(c) else c for c in contexts]


def _is_meta(context: Any) -> bool:
    name = getattr(getattr(context, "gen", None), "__name__", None)
    return isinstance(context, torch.device) or name == "init_empty_weights"


def shared_parameters(patches: Patches) -> None:
    """A parameter that `__init__` gave two names is still one parameter after loading."""

    def load(original: Any, cls: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        places = defaultdict(list)
        for holder, name, tensor in _tensors(model) if is_third_party_class(cls) else ():
            places[tensor].append((holder, name))
        shared = {tensor: each for tensor, each in places.items() if len(each) > 1 and not tensor.is_meta}
        del places  # the weights that are about to be replaced
        result = original(cls, model, *args, **kwargs)
        for unloaded, each in shared.items():
            loaded = next((holder[name] for holder, name in each if holder.get(name) is not unloaded), unloaded)
            for holder, name in each:
                if holder.get(name) is unloaded:
                    holder[name] = loaded
        return result

    patches.wrap(PreTrainedModel, "_load_pretrained_model", load)


def _tensors(model: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each parameter and buffer, after the dictionary that holds it and its name there."""
    for module in model.modules():
        for holder in (module._parameters, module._buffers):
            yield from ((holder, name, tensor) for name, tensor in holder.items() if tensor is not None)


def _keep_values(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    before = list(_tensors(model))
    original(model, *args, **kwargs)
    for holder, name, tensor in before if is_third_party_class(type(model)) else ():
        if holder[name] is not tensor and not tensor.is_meta and holder[name].shape == tensor.shape:
            holder[name].data = tensor.data.to(holder[name].device)
            if not isinstance(tensor, torch.nn.Parameter) or getattr(tensor, "_is_hf_initialized", False):
                holder[name]._is_hf_initialized = True


def loaded_weights(patches: Patches) -> None:
    """An old `_init_weights`, which writes through `.data`, reaches the missing weights only."""
    patches.wrap(PreTrainedModel, "_initialize_missing_keys", _initialise_missing)


def _initialise_missing(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if not any(is_third_party_class(type(module)) for module in model.modules()):
        original(model, *args, **kwargs)
        return
    for module in filter(lambda module: is_third_party_class(type(module)), model.modules()):
        if all(getattr(tensor, "_is_hf_initialized", False) for tensor in (*module.parameters(), *module.buffers())):
            module._is_hf_initialized = True
    with _loaded_weights_hidden(model):
        original(model, *args, **kwargs)


@contextmanager
def _loaded_weights_hidden(model: Any) -> Iterator[None]:
    loaded = list(_tensors(model))
    loaded = [entry for entry in loaded if type(entry[2]) is torch.nn.Parameter]
    loaded = [entry for entry in loaded if getattr(entry[2], "_is_hf_initialized", False)]
    for holder, name, weight in loaded:
        holder[name] = torch.nn.Parameter(weight.to("meta"), weight.requires_grad)
        holder[name]._is_hf_initialized = True
    try:
        yield
    finally:
        for holder, name, weight in loaded:
            holder[name] = weight


def default_dtype(patches: Patches) -> None:
    """An old model loads in torch's default dtype unless told otherwise, and not in the checkpoint's."""

    def load(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        told = any(kwargs.get(name) is not None for name in ("dtype", "torch_dtype", "quantization_config"))
        if eras.is_old_model(cls) and not told and not hasattr(kwargs.get("config"), "quantization_config"):
            kwargs["dtype"] = torch.get_default_dtype()
        return original(cls, *args, **kwargs)

    patches.wrap(PreTrainedModel, "from_pretrained", load)


def checkpoint_keys(patches: Patches) -> None:
    """An old model's weights are not fused or renamed for the shipped model of the same `model_type`."""
    mapping = import_module("transformers.conversion_mapping")

    def conversions(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        old = [m for m in model.modules() if isinstance(m, PreTrainedModel) and eras.is_old_model(type(m))]
        old = [m for m in old if not any("forward" in vars(base) for base in _shipped_models(type(m)))]
        hidden = {name for module in old for name in (type(module).__name__, module.config.model_type)}
        with closing(Patches()) as scope:
            scope.wrap(mapping, "get_checkpoint_conversion_mapping", lambda get, k: None if k in hidden else get(k))
            return original(model, *args, **kwargs)

    for module in (mapping, modeling_utils):
        patches.wrap(module, "get_model_conversion_mapping", conversions)


def _shipped_models(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("transformers.models.")]
