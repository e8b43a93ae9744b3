"""Growing storage whose latest tokens, a question, can be temporary."""

from typing import Any

from torch import Tensor

from kvcompat.errors import CacheError
from kvcompat.storage.base import Rows, State
from kvcompat.storage.growing import Growing


class Asked(Growing):
    def reset(self) -> None:
        super().reset()
        self.context: Asked | None = None
        """The storage as it was before the question, while there is one."""

    def open(self) -> None:
        if self.context is None:
            self.context = self.fork()

    def close(self) -> None:
        if self.context is not None:
            self.restore(self.context)

    def question(self, side: int) -> Tensor:
        assert self.context is not None
        return self.read(max(self.context.seen, self.first(self.seen)))[side]

    def tensor(self, side: int) -> Any:
        return super().tensor(side) if self.context is None else self.context.tensor(side)

    def assign(self, side: int, tensor: Any) -> None:
        if self.context is not None:
            raise CacheError("the context cannot be assigned while it has temporary tokens; call clear_temp_kv_cache()")
        super().assign(side, tensor)

    def truncate(self, length: int) -> None:
        super().truncate(length)
        if self.context is not None and length <= self.context.seen:
            self.context = None

    def select(self, rows: Rows) -> None:
        super().select(rows)
        if self.context is not None and self.context.rows > 1:
            self.context = self.context.fork()
            self.context.select(rows)

    def state(self) -> State:
        return {**super().state(), "context": self.context and self.context.state()}

    def load(self, state: State) -> None:
        super().load(state)
        if state["context"]:
            self.context = Asked(self.window)
            self.context.load(state["context"])
