"""Find out whether a model's recurrent layers go on from their cached state when they are fed several tokens.

Mamba and its kin read the state for a single token only, and start from zeros otherwise, with no error.
"""

import copy
import weakref

import torch

from kvcompat.adapters.inputs import signature_of
from kvcompat.adapters.native import STATES
from kvcompat.adapters.upstream import Model
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.state import CacheState

FORGETS = "this model forgets its recurrent state when it is fed several tokens at once"

_KNOWN: "weakref.WeakKeyDictionary[torch.nn.Module, bool]" = weakref.WeakKeyDictionary()


def forgets(model: Model, state: CacheState) -> bool:
    """Whether a pass of several tokens would ignore a state that the cache holds."""
    if state.is_scratch or not any(native.states(name) for native in state.natives() for name in STATES):
        return False
    if model not in _KNOWN:
        _KNOWN[model] = _observe(model)
    return _KNOWN[model]


@torch.no_grad()
def _observe(model: Model) -> bool:
    """A state of NaNs shows in the output of any pass that reads it, in every precision."""
    keyword, start = str(signature_of(type(model).forward).keyword), DynamicCache(config=model.config)
    ids = torch.arange(1, 9, device=model.device)[None]

    def is_finite(ids: torch.Tensor, cache: DynamicCache) -> bool:
        return not type(model).forward(model, input_ids=ids, use_cache=True, **{keyword: cache})[0].isnan().any()

    start.kv_state.is_scratch = True
    is_finite(ids, start)
    for name in STATES:
        cache = copy.deepcopy(start)
        poisoned = [each.fill_(torch.nan) for native in cache.kv_state.natives() for each in native.states(name)]
        if poisoned and is_finite(ids[:, :2], cache):
            return True
    return False
