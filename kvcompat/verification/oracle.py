"""The uncached forward pass, with the positions that an evicting cache has dropped hidden from it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from kvcompat.adapters import attention, models
from kvcompat.adapters.masks import bias_of
from kvcompat.attaching.backend import ConfigProxy
from kvcompat.attaching.compressed import CompressedCache
from kvcompat.attaching.training import replaced
from kvcompat.caches.rolling import RollingCache

NAME = "kvcompat-oracle"
_EVERY_LAYER = -1


class _OracleConfig(ConfigProxy):
    _attn_implementation = NAME
    hidden: Callable[[int, int], Tensor]


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    hidden = module.config.hidden(*query.shape[:2]).to(query.device)
    if attention_mask is None:
        attention_mask = torch.ones_like(hidden[:1, :1]).tril()
    mask = attention_mask[..., : key.shape[2]]
    mask = bias_of(mask, query.dtype) if mask.dtype == torch.bool else mask
    own = attention.OwnAttention.of(type(module), models.implementation(module.config.real)).function
    return own(module, query, key, value, torch.where(hidden, torch.finfo(mask.dtype).min, mask), **kwargs)


class Evictions:
    """For each query so far, and each layer, the (rows, kv_heads, columns) that the cache had dropped by then."""

    def __init__(self, cache: Any, attached: bool) -> None:
        self.cache, self.attached = getattr(cache, "self_attention_cache", cache), attached
        self.dropped: list[dict[int, Tensor]] = []

    def before_step(self, start: int, real: Tensor) -> None:
        """`real` is the mask of tokens that are not padding, up to the last of the step."""
        del self.dropped[start:]
        self.dropped += [self._dropped(start, query, real.cpu()) for query in range(start, real.shape[1])]

    def _dropped(self, start: int, query: int, real: Tensor) -> dict[int, Tensor]:
        cache, layers = self.cache, {}
        if isinstance(cache, CompressedCache) and start:
            kept = {index: cache.kept_positions(index).cpu() for index in range(len(cache))}
            layers = {index: ~(each[..., None] == torch.arange(start)).any(2) for index, each in kept.items()}
        elif isinstance(cache, RollingCache):
            ranks = real.cumsum(1) - 1
            newest = ranks[:, query if self.attached else -1, None]
            gone = (ranks >= cache.sinks) & (ranks <= newest - cache.window + cache.sinks)
            layers = {_EVERY_LAYER: gone[:, None]}
        return {index: mask for index, mask in layers.items() if mask.any()}

    def __bool__(self) -> bool:
        return any(self.dropped)

    def _hidden(self, layer: int, rows: int, heads: int) -> Tensor:
        tokens = len(self.dropped)
        hidden = torch.zeros(rows, heads, tokens, tokens, dtype=torch.bool)
        for query, layers in enumerate(self.dropped):
            if (mask := layers.get(layer, layers.get(_EVERY_LAYER))) is not None:
                mask = mask.repeat_interleave(rows // len(mask), 0).repeat_interleave(heads // mask.shape[1], 1)
                hidden[:, :, query, : mask.shape[2]] = mask[..., :tokens]
        return hidden

    def _layers_of(self, module: nn.Module) -> list[int]:
        """The layer that each call of the module reads: it may be another's, or differ from loop to loop."""
        if isinstance(self.cache, CompressedCache):
            return [layer for reader, layer in self.cache.kv_state.readers if reader == id(module)]
        return [_EVERY_LAYER]

    @contextmanager
    def applied(self, attentions: list[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in filter(self._layers_of, attentions if self else ()):
                attention.register(NAME, _attention)
                config = _OracleConfig(
                    module.config.real if isinstance(module.config, ConfigProxy) else module.config, type(module)
                )
                layers = cycle(self._layers_of(module))
                vars(config)["hidden"] = lambda rows, heads, layers=layers: self._hidden(next(layers), rows, heads)
                stack.enter_context(replaced(module, "config", config))
            yield
