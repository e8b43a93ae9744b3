"""The processes among which tensor parallelism has divided a model's key-value heads."""

from typing import Any, NamedTuple, TypeVar

import torch

from kvcompat.adapters import plan

T = TypeVar("T")


class Shards(NamedTuple):
    group: Any = None
    """None if this process has all the heads."""

    @classmethod
    def of(cls, model: Any, held_heads: int) -> "Shards":
        size = getattr(model, "_tp_size", None) or 1
        if size == 1 or held_heads * size != plan.setting(model.config, "num_key_value_heads"):
            return cls()
        mesh = model._device_mesh
        return cls(mesh.get_group("tp" if mesh.ndim > 1 else None))

    @property
    def rank(self) -> int:
        return 0 if self.group is None else torch.distributed.get_rank(self.group)

    def gather(self, mine: T) -> list[T]:
        """Every process's value, in the order of their heads. All of them must call this."""
        if self.group is None:
            return [mine]
        values = [mine] * torch.distributed.get_world_size(self.group)
        torch.distributed.all_gather_object(values, mine, self.group)
        return values
