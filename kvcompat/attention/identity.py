"""Tell whether a model still computes the keys that it computed before."""

import hashlib
import os
from typing import Any

import torch
from torch import Tensor, nn

from kvcompat.adapters import models, plan
from kvcompat.attention.history import Identity, scrambled

_SAMPLES = 16
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_SETTINGS = ("model_type", "num_attention_heads", "sliding_window", "rms_norm_eps", "layer_norm_epsilon")


def identify(root: nn.Module, config: Any, token: int) -> Identity:
    """`token` tells this model object from others in the process."""
    config = plan.text_config(config)
    facts: list[Any] = [plan.setting(config, name) for name in _SETTINGS]
    weights: dict[int, Tensor] = {}
    frequencies: set[str] = set()
    for module in root.modules():
        weights.update((id(weight), weight) for weight in module._parameters.values() if weight is not None)
        state = vars(module)
        if "_active_adapter" in state:  # PEFT, which applies `adapter_names=` through hooks that we cannot read
            facts.append(os.urandom(8) if module._forward_pre_hooks else [state.get(name) for name in _ADAPTER_STATE])
        if isinstance(table := module._buffers.get("inv_freq"), Tensor) and not table.is_meta:
            frequencies.add(f"{float(table.flatten()[-1]):.2e}")
    samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for weight in weights.values():
        flat = models.local_tensor(weight.detach()).reshape(-1)
        if not flat.is_meta:
            samples.setdefault((flat.device, flat.dtype), []).append(flat[:: len(flat) // _SAMPLES | 1])
    # A sum of the bit patterns does not depend on the order in which a release creates its modules.
    total = sum(int(scrambled(torch.cat(each).float().view(torch.int32).long()).sum()) for each in samples.values())
    kinds = sorted({device.type for device, _ in samples})
    autocast = [str(torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)]
    facts += [total % 2**64, sorted(frequencies), sorted({str(dtype) for _, dtype in samples}), autocast]
    writes = sum(weight._version for weight in weights.values() if not weight.is_inference())
    return Identity(hashlib.sha256(repr(facts).encode()).hexdigest()[:32], (token, writes))
