"""Put the entries and the seam into a model, and take them out again."""

import os
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from kvcompat.adapters import models, release
from kvcompat.attention import seam
from kvcompat.attention.entry import Entry
from kvcompat.attention.history import Identity
from kvcompat.attention.identity import identify
from kvcompat.attention.step import Managed
from kvcompat.errors import CacheError

_MARK = "_kvcompat_attachment"
_registered = False


class Attachment:
    """`adopt` turns the empty cache that `generate` makes into one of ours."""

    def __init__(self, root: Any, adopt: Callable[[Any], Managed]) -> None:
        self.root, self.adopt, self.active = root, adopt, True
        self.token = int.from_bytes(os.urandom(8), "little")
        self.rotations: dict[Any, Any] = {}
        """What `rotary.rotations` has found out about the model."""
        self._replaced: list[tuple[nn.Module, str, Any, Any]] = []
        self.attentions = [module for module in root.modules() if models.uses_attention_interface(module)]
        self.offset_keepers = models.position_offsets(root)
        for module in self.attentions:
            self._replace(module, "config", seam.SeamConfig(module.config))
        for model in models.pretrained_models(root):
            entry = Entry(self, model)
            self._replace(model, _MARK, self)
            for name, method in (
                ("forward", entry.forward),
                ("generate", entry.generate),
                (models.CACHE_MAKER, entry.make_cache),
            ):
                if hasattr(model, name):
                    inner = getattr(model, name)
                    self._replace(
                        model, name, update_wrapper(partial(method, inner), inner, ("__name__", "__doc__"), ())
                    )

    def _replace(self, module: nn.Module, name: str, value: Any) -> None:
        self._replaced.append((module, name, vars(module).get(name), value))
        vars(module)[name] = value

    def remove(self) -> None:
        """A method that someone has wrapped since stays in place, and now only passes its calls on."""
        self.active = False
        for module, name, before, ours in self._replaced:
            if vars(module).get(name) is ours:
                del vars(module)[name]
                if before is not None:
                    vars(module)[name] = before

    @property
    def has_seam(self) -> bool:
        return bool(self.attentions) and self.root.config._attn_implementation in seam.IMPLEMENTATIONS

    def require_seam(self, feature: str) -> None:
        name, implementation = type(self.root).__name__, self.root.config._attn_implementation
        if not self.attentions:
            raise CacheError(
                f"{feature} needs the attention interface of transformers, which {name} does not use on "
                f"{release.INSTALLED}; try a newer release, or use DynamicCache or QuantizedCache"
            )
        if not self.has_seam:
            raise CacheError(
                f"{feature} cannot work through {implementation}; load {name} with attn_implementation='sdpa'"
            )

    def register(self) -> None:
        """On each step, not once in `attach`, because an attached model may be unpickled in another process."""
        global _registered
        if not _registered:
            models.register_attention(seam.NAME, seam.attention)
            _registered = True

    def identity(self) -> Identity:
        return identify(self.root, self.root.config, self.token)


def _outermost(model: Any) -> list[Any]:
    found = models.pretrained_models(model) if isinstance(model, nn.Module) else []
    if not found:
        raise CacheError(f"expected a transformers model, or a module that holds one, not {type(model).__name__}")
    inner = {id(each) for outer in found for each in models.pretrained_models(outer)[1:]}
    return [each for each in found if id(each) not in inner]


def is_attached(model: Any) -> bool:
    return _MARK in vars(_outermost(model)[0])


def attach(model: Any, adopt: Callable[[Any], Managed]) -> Attachment:
    """Return the attachment of the first transformers model in `model`."""
    release.require("attach()")
    roots = _outermost(model)
    for root in roots:
        if _MARK not in vars(root):
            detach(root)  # its parts may have been attached alone
            Attachment(root, adopt)
    attachment: Attachment = vars(roots[0])[_MARK]
    return attachment


def detach(model: Any) -> None:
    """Undo `attach`. A model that is not attached is left alone."""
    for root in _outermost(model):
        for each in models.pretrained_models(root):
            if _MARK in vars(each):
                vars(each)[_MARK].remove()
