"""`DynamicCache`: keeps every token that the model can still attend to, and grows in place."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from kvcompat.adapters import namesakes, plan
from kvcompat.adapters.upstream import Config
from kvcompat.caches.base import Cache


class DynamicCache(Cache, namesakes.DynamicCache):
    """Keeps every token, and grows in place.

    Args:
        ddp_cache_data: the (keys, values) of each layer to start from, or a cache. A config may be given here too.
        config: the model's config. With it, sliding layers hold only their window, and linear-attention layers work.
        offloading: keep all but the current layer in host memory.
        offload_only_non_sliding: with `offloading`, leave sliding layers on their device.
        num_hidden_layers: some releases take this. It is not needed.

    Example:
        cache = kvcompat.DynamicCache(config=model.config)
        model.generate(**prompt, past_key_values=cache)
    """

    def __init__(
        self,
        ddp_cache_data: Iterable[Sequence[Tensor]] | Config | None = None,
        config: Config | None = None,
        offloading: bool = False,
        offload_only_non_sliding: bool = False,
        *,
        num_hidden_layers: int | None = None,
        _distributed_cache_data: Iterable[Sequence[Tensor]] | None = None,
    ) -> None:
        data = _distributed_cache_data if ddp_cache_data is None else ddp_cache_data
        if hasattr(data, "to_dict"):
            data, config = None, data
        policy = (
            self.policy_class(offloading=True, only_non_sliding=offload_only_non_sliding)
            if offloading
            else self.kv_policy
        )
        self.kv_configure(policy, () if config is None else plan.plan(config))
        if data is not None and not isinstance(data, int):  # 4.45 to 4.49 take the number of layers here
            self._fill(data)


class OffloadedCache(DynamicCache, namesakes.OffloadedCache):
    """A `DynamicCache` that keeps all but the current layer in host memory.

    Args:
        config: the model's config.

    Example:
        model.generate(**prompt, past_key_values=kvcompat.OffloadedCache(model.config))
    """

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config=config, offloading=True)
