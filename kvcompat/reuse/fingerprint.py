"""`Fingerprint`: everything about a model that its keys depend on."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kvcompat import torch_private
from kvcompat.adapters import models, plan, release
from kvcompat.adapters.upstream import Config, Model
from kvcompat.reuse.hashing import scrambled, tensor_digest, text_digest
from kvcompat.reuse.user_code import Inspection, short_name

SAMPLED_WEIGHTS = "the samples of the weights"
"""All that a file of format 1 knows of its model."""
ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")

_IDLE_SETTINGS = frozenset(
    {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "return_dict"}
)
_IDLE_SETTINGS |= {"output_attentions", "output_hidden_states", "output_router_logits", "id2label", "label2id"}
_IDLE_SETTINGS |= {"pad_token_id", "bos_token_id", "eos_token_id", "cache_implementation"}
_IDLE_ATTRIBUTES = frozenset({"config", "generation_config", "name_or_path", "warnings_issued", "forward", "loss_type"})
_IDLE_ATTRIBUTES |= {"rope_deltas", "gradient_checkpointing", "hf_device_map", "kvcompat", "peft_config", "training"}
_IDLE_ATTRIBUTES |= {"prepare_inputs_for_generation", "generate", *torch_private.MODULE_INTERNALS}
_SCALARS = (bool, int, float, str, type(None), torch.dtype)


class Fingerprint(NamedTuple):
    """Digests of facts, by the facts' names. One that is only comparable within a release has that in its name."""

    model: dict[str, str]
    """Weights, adapters, config and modules. Keys from a model that differs in these must not be continued."""
    conditions: dict[str, str]
    """Hooks, precision, buffers and modules' attributes. Keys from other conditions are not reused."""

    def model_difference(self, other: "Fingerprint") -> str | None:
        """What differs in `model`, in words."""
        return self._difference(other, self.model, other.model)

    def difference(self, other: "Fingerprint") -> str | None:
        """What differs in anything that both know, in words."""
        return self.model_difference(other) or self._difference(other, self.conditions, other.conditions)

    def _difference(self, other: "Fingerprint", own: dict[str, str], its: dict[str, str]) -> str | None:
        name = next((name for name, digest in own.items() if its.get(name, digest) != digest), None)
        if name is not None and name.startswith("the config"):
            settings = (each for each in self.conditions if each.startswith("config."))
            name = next((each for each in settings if other.conditions.get(each) != self.conditions[each]), name)
        return name and name.partition(" in transformers ")[0]


def _plain(value: object) -> object:
    """What can be compared of a value."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Tensor):
        return tensor_digest(value) if type(value) is Tensor and not value.is_meta else tuple(value.shape)
    if isinstance(value, dict):
        return sorted((str(key), repr(_plain(item))) for key, item in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        items = [repr(_plain(item)) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _settings(config: Config, prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in vars(config).items():
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            yield from _settings(value, f"{prefix}{name}.")
        elif name not in _IDLE_SETTINGS and not name.startswith("_"):
            yield prefix + name, _plain(value)
    if vars(config).get("attn_logit_softcapping"):  # which some implementations leave out
        yield f"{prefix}attn_implementation", models.implementation(config)


def _body(model: Model) -> nn.Module:
    """The model without its output layer, which no key depends on, if that is all that it adds to its base model."""
    base, head = model.base_model, models.output_layer(model)
    only_adds_head = all(child is base or child is head for child in model.children())
    body: nn.Module = base if only_adds_head and not any(torch_private.own_tensors(model)) else model
    return body


def _digest(module: nn.Module, name: str, tensor: Tensor) -> list[str]:
    parts = models.readable_parts(module, name, tensor)
    return ["unreadable"] if parts is None else [tensor_digest(part) for part in parts]


def _autocast(model: Model) -> list[str]:
    kinds = sorted({"cpu", model.device.type} - {"meta"})
    return [str(torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)]


def take(model: Model, inspection: Inspection, earlier: Fingerprint | None = None) -> Fingerprint:
    """Read every weight. `earlier` is the fingerprint that this one will be compared with."""
    weights: list[tuple[str, list[str]]] = []
    buffers, modules, adapters, frequencies = weights.copy(), [], [], set()
    attributes: dict[str, list[object]] = defaultdict(list)
    for path, module in _body(model).named_modules():
        state, kind = vars(module), type(module).__name__
        if kind == "OptimizedModule":
            continue
        modules.append((short_name(path), kind, getattr(type(module).forward, "__qualname__", None)))
        parameters, own_buffers = torch_private.own_tensors(module)
        for name, tensor in (parameters | own_buffers).items():
            if tensor is None:
                continue
            if name.endswith("inv_freq"):
                frequencies |= set() if tensor.is_meta else {f"{each:.4e}" for each in tensor.flatten().tolist()}
            is_weight = name in parameters or torch_private.is_persistent(module, name)
            (weights if is_weight else buffers).append((short_name(f"{path}.{name}"), _digest(module, name, tensor)))
        if "_active_adapter" in state:
            adapters.append([_plain(state.get(name)) for name in ADAPTER_STATE])
        for name in state.keys() - _IDLE_ATTRIBUTES:
            if not (
                name.startswith("_") and (models.is_pretrained_model(module) or not isinstance(state[name], float))
            ):
                attributes[f"{kind}.{name}"].append(_plain(state[name]))
    settings, here = dict(_settings(model.config, "config.")), f"in transformers {release.INSTALLED}"
    facts = {
        "the weights": sorted(weights),
        "the adapters": adapters,
        f"the config {here}": sorted(settings.items()),
        f"the modules {here}": modules,
    }
    unreadable = any("unreadable" in digests for _, digests in (*weights, *buffers))
    conditions = {
        "the hooks or replaced functions": inspection.identity,
        "the autocast precision": _autocast(model),
        "the dropout": active_dropout(model),
        "the rotary frequencies": sorted(frequencies),
        "a weight that cannot be read": secrets.token_hex(8) if unreadable else None,
        **settings,
        **attributes,
        f"the buffers {here}": buffers,
        f"the attributes of the modules {here}": sorted(attributes),
    }
    result = Fingerprint(*({name: text_digest(fact) for name, fact in each.items()} for each in (facts, conditions)))
    if earlier is not None and SAMPLED_WEIGHTS in earlier.model:
        result.model[SAMPLED_WEIGHTS] = _format_1_digest(model)
    return result


def active_dropout(model: nn.Module) -> str | None:
    """The name of a module in training mode that adds noise, so that no two passes compute the same keys."""
    for path, module in model.named_modules():
        if module.training:
            noisy = "Dropout" in type(module).__name__ or "BatchNorm" in type(module).__name__
            for name, rate in vars(module).items():
                if (noisy or "drop" in name or "noise" in name) and isinstance(rate, float) and rate > 0:
                    return path or type(model).__name__
    return None


def _format_1_digest(model: Model) -> str:
    """Of sixteen samples of each weight, the adapters and the precision. Files depend on every detail of this."""
    names = ("model_type", "num_attention_heads", "sliding_window", "rms_norm_eps", "layer_norm_epsilon")
    facts: list[object] = [plan.setting(model.config, name) for name in names]
    facts += [
        [vars(each).get(name) for name in ADAPTER_STATE] for each in model.modules() if "_active_adapter" in vars(each)
    ]
    tables = (table for name, table in model.named_buffers() if name.split(".")[-1] == "inv_freq" and not table.is_meta)
    weights = [getattr(each, "to_local", each.detach)().detach().reshape(-1) for each in model.parameters()]
    samples = [flat[:: len(flat) // 16 | 1] for flat in weights if not flat.is_meta]
    total = sum(int(scrambled(each.float().contiguous().view(torch.int32).long()).sum()) for each in samples)
    frequencies = sorted({f"{float(table.flatten()[-1]):.2e}" for table in tables})
    facts += [total % 2**64, frequencies, sorted({str(each.dtype) for each in samples}), _autocast(model)]
    return text_digest(facts)
