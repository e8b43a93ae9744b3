"""`Attachment`: the settings of an attached model, and what each call works out about that model."""

from dataclasses import dataclass
from typing import NamedTuple

from kvcompat.adapters import attention, models, plan, release
from kvcompat.adapters.inputs import Signature, placeholder_ids
from kvcompat.adapters.upstream import Config, Model
from kvcompat.caches.store.prefix_store import PrefixStore
from kvcompat.reuse.watch import Watch

MARK = "kvcompat"
"""The attribute of a model that holds its `Attachment`."""


@dataclass
class Attachment:
    """Each transformers model within an attached one has its own. It refers to no module, so it makes no cycle."""

    signature: Signature
    is_root: bool
    attention_config: Config | None = None
    """The config of the decoder's attention modules, if they use transformers' attention interface."""
    trust_hooks: bool = False
    fast: bool = False
    static_length: int = 0
    """The longest static cache that `generate` has made. Later ones are as long, so that no step compiles again."""
    store: PrefixStore | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle of the model has no store, and so nobody's prompts."""
        return {**vars(self), "store": None}


def backend_error(model: Model, attachment: Attachment, implementation: str) -> str | None:
    """Why the model's attention cannot go through the attention backend, as the end of a sentence about a cache."""
    if attachment.attention_config is None:
        return (
            f"needs the attention interface of transformers, which {type(model).__name__} does not use on "
            f"{release.INSTALLED}; try a newer release, or use DynamicCache or QuantizedCache"
        )
    if not attention.is_supported(implementation):
        return f"cannot work through {implementation}; load {type(model).__name__} with attn_implementation='sdpa'"
    return None


class AttachedModel(NamedTuple):
    """An attached model as one call of `forward` or `generate` finds it."""

    model: Model
    attachment: Attachment
    watch: Watch
    implementation: str
    backend_error: str | None
    placeholders: list[int]
    stable_positions: float
    longrope_switch: float
    wants_attentions: bool

    @classmethod
    def of(cls, model: Model, inspect: bool) -> "AttachedModel":
        """Without `inspect`, the last search for users' code stands unless the model has visibly changed."""
        attachment, config = vars(model)[MARK], plan.text_config(model.config)
        implementation = models.implementation(attachment.attention_config or model.config)
        return cls(
            model,
            attachment,
            Watch.of(model, inspect),
            implementation,
            backend_error(model, attachment, implementation),
            placeholder_ids(model.config),
            plan.stable_positions(config),
            plan.longrope_switch(config),
            bool(getattr(model.config, "output_attentions", False)),
        )

    @property
    def user_code(self) -> str | None:
        """Code that must see every row, token and step, in words."""
        return None if self.attachment.trust_hooks else self.watch.inspection.user_code
