"""`DynamicCache`: keeps every token that the model can still attend to, and grows in place."""

from collections.abc import Iterable
from typing import Any

from kvcompat.adapters import plan, upstream
from kvcompat.adapters.layer import Layer
from kvcompat.attention.step import Step, new_tokens
from kvcompat.caches.base import Cache
from kvcompat.storage.base import Store
from kvcompat.storage.growing import Growing


class DynamicCache(Cache, upstream.DynamicCache):  # type: ignore[misc]
    """With `config`, sliding layers hold only their window, and linear-attention layers their state."""

    _lossless = True

    def __init__(
        self,
        ddp_cache_data: Any = None,
        config: Any = None,
        offloading: bool = False,
        offload_only_non_sliding: bool = False,
        *,
        num_hidden_layers: int | None = None,
        _distributed_cache_data: Iterable[Any] | None = None,
    ) -> None:
        Cache.__init__(self, offloading=offloading, offload_only_non_sliding=offload_only_non_sliding)
        data = _distributed_cache_data if ddp_cache_data is None else ddp_cache_data
        if hasattr(data, "to_dict"):  # DynamicCache(config)
            data, config = None, data
        if config is not None:
            self._follow(plan.plan(config))
        if data is not None and not isinstance(data, int):  # 4.45 to 4.49 take the number of layers here
            self._fill(data)

    def _new_store(self, window: int | None) -> Store:
        return Growing(window if upstream.BUILDS_LAYERS else None)

    @property
    def _stackable(self) -> bool:  # type: ignore[override]
        plain = all(isinstance(layer, Layer) for layer in self.layers) and not self.offloading
        return plain and self._lossless

    def _begin(self, step: Step) -> None:
        if not self.layers and plan.has_special_layers(step.entry.config):
            self._follow(plan.plan(step.entry.config))
        self._check(step.entry.config, 0, 0)
        if self._foreign_layers():  # a model reads their states before it updates them
            self._fit_batch(new_tokens(step.inputs))


class OffloadedCache(DynamicCache):
    """Keeps all but the current layer in host memory."""

    def __init__(self, config: Any = None) -> None:
        super().__init__(config=config, offloading=True)
