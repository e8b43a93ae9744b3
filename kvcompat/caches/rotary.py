"""Find out how a model rotates its keys, by watching it, so that keys and queries can be moved to other positions."""

import weakref
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.adapters import plan
from kvcompat.adapters.inputs import LAST_LOGITS
from kvcompat.adapters.layer import Layer
from kvcompat.caches.base import Cache
from kvcompat.caches.context import ForwardContext
from kvcompat.errors import CacheError
from kvcompat.torch_private import version

_TOLERANCE = 0.1
_PROBE_TOKENS = 4


class Rotation(NamedTuple):
    """How one layer turns pairs of channels by a token's position."""

    frequencies: tuple[float, ...]
    interleaved: bool
    """Whether a pair is two neighbours, or one channel from each half."""
    trailing: bool
    """Whether the rotated channels are the last of a head, or the first."""

    def table(self, shifts: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Cosines and sines for (rows, tokens) shifts. Angles are float64, so that a huge shift is exact too."""
        angles = shifts.cpu().double()[:, None, :, None] * torch.tensor(self.frequencies, dtype=torch.float64)
        return angles.cos().float().to(device, non_blocking=True), angles.sin().float().to(device, non_blocking=True)

    def apply(self, tensor: Tensor, table: tuple[Tensor, Tensor]) -> Tensor:
        (cos, sin), width = table, 2 * len(self.frequencies)
        start = tensor.shape[3] - width if self.trailing else 0
        part = tensor[..., start : start + width].float()
        x, y = (part[..., 0::2], part[..., 1::2]) if self.interleaved else part.chunk(2, 3)
        pair = [x * cos - y * sin, y * cos + x * sin]
        turned = (torch.stack(pair, 4).flatten(3) if self.interleaved else torch.cat(pair, 3)).to(tensor.dtype)
        if width == tensor.shape[3]:
            return turned
        return torch.cat([tensor[..., :start], turned, tensor[..., start + width :]], 3)


Rotations = dict[int, Rotation | None]
"""Each attention layer's rotation; None in a layer that has none."""

_KNOWN: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, list[torch.nn.Module], Rotations]]" = (
    weakref.WeakKeyDictionary()
)


def _tables(modules: list[torch.nn.Module]) -> list[Tensor]:
    buffers = (each for module in modules for each in module.named_buffers(recurse=False))
    return [table for name, table in buffers if name.endswith("inv_freq") and "original" not in name]


def rotations(context: ForwardContext, positions: int) -> Rotations:
    """The rotations at the first `positions`. They are found out again when the model's frequencies change."""
    model = context.model
    key, modules, found = _KNOWN.get(model, (None, [], {}))
    if context.tokens.shape[1] > 1 or not modules:
        modules = [module for module in model.modules() if module is not model and _tables([module])]
    tables = _tables(modules)
    if key != (key := (positions, [(table.data_ptr(), table.dtype, version(table)) for table in tables])):
        if positions > plan.stable_positions(model.config):
            raise CacheError(
                f"this model rescales its rotary embedding past {plan.stable_positions(model.config):.0f} positions; "
                "use a window_length no larger than that"
            )
        found = _observe(context, positions, tables)
        _KNOWN[model] = key, modules, found
    return found


def _observe(context: ForwardContext, positions: int, tables: list[Tensor]) -> Rotations:
    """A token alone attends to itself, so at every position it has the same keys, but for their rotation."""
    model, parameters, device, blank = context.model, context.signature.parameters, context.tokens.device, Cache()
    refusal = CacheError(
        f"SinkCache counts positions inside its window, which needs rotary position embeddings. {type(model).__name__} "
        "has learned absolute positions, or another kind that cannot be moved; use RollingCache within its length"
    )
    if "position_ids" not in parameters or not tables:
        raise refusal
    context.require_backend("SinkCache")
    shifts = torch.tensor([0, 1, positions // 3, positions - 1]).repeat_interleave(_PROBE_TOKENS)[:, None]
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = (torch.arange(len(shifts)) % _PROBE_TOKENS + 1)[:, None] * vocabulary // (_PROBE_TOKENS + 4)
    inputs = {"input_ids": ids.to(device), "position_ids": shifts.to(device), "use_cache": True}
    inputs |= {name: 1 for name in LAST_LOGITS[:1] if name in parameters}
    modes, blank.kv_state.is_scratch = [(module, module.training) for module in model.modules()], True
    try:
        with torch.no_grad():
            model.eval()
            context.run_model(inputs, blank)
    finally:
        for module, mode in modes:
            module.training = mode
    spectra = {tuple(sign * each for each in table.tolist()) for table in tables if table.ndim == 1 for sign in (1, -1)}
    candidates = [Rotation(*each) for each in product(sorted(spectra), (False, True), (False, True))]
    found = {}
    for index, layer in enumerate(blank.layers):
        if isinstance(layer, Layer) and layer.is_initialized:
            error, found[index] = min(_fits(layer.keys.cpu().float(), shifts, candidates), key=lambda fit: fit[0])
            if not error < _TOLERANCE:
                raise refusal
    if not any(found.values()):
        raise refusal
    return found


def _fits(keys: Tensor, shifts: Tensor, candidates: list[Rotation]) -> list[tuple[float, Rotation | None]]:
    """The relative error with which each candidate, or none, turns the keys at position 0 into the others."""
    origin = keys[:_PROBE_TOKENS].repeat(len(keys) // _PROBE_TOKENS, 1, 1, 1)
    guesses: list[tuple[Tensor, Rotation | None]] = [(origin, None)]
    guesses += [
        (each.apply(origin, each.table(shifts, keys.device)), each)
        for each in candidates
        if 2 * len(each.frequencies) <= keys.shape[3]
    ]
    return [(float((guess - keys).norm() / keys.norm().clamp(min=1e-30)), each) for guess, each in guesses]
