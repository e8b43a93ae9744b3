"""`attach` and `detach`: give a model a subclass of its class, with our methods, and take it away again.

Methods set on the object would hold it in a cycle, and a replica for `DataParallel` would go on calling the original.
"""

from collections.abc import Callable
from functools import cache, partial, update_wrapper, wraps
from typing import TypeVar

from torch import nn

from kvcompat.adapters import attention, models, release
from kvcompat.adapters.inputs import signature_of
from kvcompat.adapters.masks import OLD_BUILDER
from kvcompat.adapters.upstream import Model, Output
from kvcompat.attaching import default_cache, masks, wrappers
from kvcompat.attaching.attachment import MARK, Attachment
from kvcompat.attaching.backend import ConfigProxy
from kvcompat.caches.store.prefix_store import PrefixStore
from kvcompat.errors import CacheError
from kvcompat.reuse.user_code import SAVED_FORWARD

M = TypeVar("M", bound=nn.Module)
_BASE = "_kvcompat_base"
_METHODS: dict[str, Callable[..., object]] = {
    "generate": wrappers.generate,
    "prepare_inputs_for_generation": wrappers.prepare_inputs,
    models.CACHE_MAKER: default_cache.make_cache,
}


class _Outermost:
    """A method that stays outermost even if another is set on the object, as PEFT does for each `generate`."""

    def __init__(self, base: type, name: str) -> None:
        self.base, self.name = base, name

    def __get__(self, model: Model, owner: type | None = None) -> object:
        if model is None:
            return getattr(self.base, self.name)
        inner = vars(model).get(self.name) or getattr(self.base, self.name).__get__(model)
        if MARK not in vars(model):
            return inner
        return update_wrapper(partial(_METHODS[self.name], model, inner), inner, ("__name__", "__doc__"), ())

    def __set__(self, model: Model, method: object) -> None:
        is_ours = isinstance(method, partial) and method.func is _METHODS[self.name] and method.args[0] is model
        model.__dict__[self.name] = method.args[1] if isinstance(method, partial) and is_ours else method

    def __delete__(self, model: Model) -> None:
        model.__dict__.pop(self.name, None)


def _new_attached(base: type[nn.Module]) -> nn.Module:
    return object.__new__(_attached_class(base))  # type: ignore[arg-type]


@cache
def _attached_class(base: type[nn.Module]) -> type[nn.Module]:
    @wraps(base.forward)
    def forward(self: Model, *args: object, **kwargs: object) -> Output:
        if not hasattr(self, MARK):
            return base.forward(self, *args, **kwargs)
        return wrappers.forward(self, getattr(self, SAVED_FORWARD) or partial(base.forward, self), *args, **kwargs)

    def reduce(self: Model, protocol: object) -> tuple[object, ...]:
        return (_new_attached, (base,), *base.__reduce_ex__(self, 2)[2:])

    def build_mask(self: Model, *args: object, **kwargs: object) -> object:
        return masks.old_builder(self, getattr(base, OLD_BUILDER), *args, **kwargs)

    members: dict[str, object] = {name: _Outermost(base, name) for name in _METHODS if hasattr(base, name)}
    members |= {OLD_BUILDER: build_mask} if hasattr(base, OLD_BUILDER) else {}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce, _BASE: base, SAVED_FORWARD: None}
    return type(base)(base.__name__, (base,), members)  # type: ignore[misc, no-any-return]


def outermost(model: object) -> list[Model]:
    """The transformers models in `model` that are not part of another."""
    found = models.pretrained_models(model) if isinstance(model, nn.Module) else []
    if not found:
        raise CacheError(f"expected a transformers model, or a module that holds one, not {type(model).__name__}")
    inner = {id(each) for outer in found for each in models.pretrained_models(outer)[1:]}
    return [each for each in found if id(each) not in inner]


def is_attached(model: nn.Module) -> bool:
    return MARK in vars(outermost(model)[0])


def attach(
    model: M, *, store: PrefixStore | None = None, trust_hooks: bool | None = None, fast: bool | None = None
) -> M:
    """Give `model` the attention backend and prefix reuse in `generate`, and return it. `detach` undoes this.

    Attaching again changes only the settings that are given.

    Args:
        model: a transformers model, or a module that holds one.
        store: a `generate` that is given no cache starts from this, and leaves its tokens there. It then takes
            `namespace=`, a string: requests share prefixes only within one namespace.
        trust_hooks: share and skip work even though the model has hooks, replaced methods or modules of your own.
            This promises that they treat every row and token alike, and do the same in every call.
        fast: on a GPU, decode with the Triton kernel, and replay the steps of `generate` from a CUDA graph. On any
            device, keep kvcompat's attention under `torch.compile`.

    Example:
        model = kvcompat.attach(AutoModelForCausalLM.from_pretrained(name))
    """
    release.require("attach()")
    if store is not None and not isinstance(store, PrefixStore):
        raise CacheError(f"store must be a kvcompat.PrefixStore, not {type(store).__name__}")
    settings: dict[str, object] = {
        name: bool(each) for name, each in {"trust_hooks": trust_hooks, "fast": fast}.items() if each is not None
    }
    settings |= {} if store is None else {"store": store}
    for root in outermost(model):
        proxies: dict[tuple[int, type], ConfigProxy] = {}
        for module in filter(attention.uses_interface, root.modules()):
            if not isinstance(config := module.config, ConfigProxy):
                vars(module)["config"] = proxies.setdefault(
                    (id(config), type(module)), ConfigProxy(config, type(module))
                )
        for each in models.pretrained_models(root):
            _attach_one(each, each is root)
            vars(getattr(each, MARK, each)).update(settings if MARK in vars(each) else {})
        for module in filter(attention.uses_interface, root.modules() if fast is not None else ()):
            module.config.set_fast(bool(fast))
    return model


def _attach_one(model: Model, is_root: bool) -> None:
    if MARK not in vars(model):
        signature = signature_of(type(model).forward)
        if signature.keyword is None and not is_root and not hasattr(model, "prepare_inputs_for_generation"):
            return
        if not hasattr(model, _BASE):
            model.__class__ = _attached_class(type(model))  # type: ignore[arg-type]
        if "forward" in vars(model):
            model.__dict__[SAVED_FORWARD] = model.__dict__.pop("forward")
        model.__dict__[MARK] = Attachment(signature, is_root)
    attachment = vars(model)[MARK]
    attachment.is_root = is_root
    configs = (vars(each).get("config") for each in reversed(models.decoder_modules(model)))
    attachment.attention_config = next((each.real for each in configs if isinstance(each, ConfigProxy)), None)


def detach(model: nn.Module) -> None:
    """Undo `attach`. A model that is not attached is left alone.

    Args:
        model: what was given to `attach`.

    Example:
        kvcompat.detach(model)
    """
    for module in (module for root in outermost(model) for module in root.modules()):
        state = vars(module)
        if isinstance(state.get("config"), ConfigProxy):
            state["config"] = state["config"].real
        if isinstance(state.get(MARK), Attachment):
            del state[MARK]
            if SAVED_FORWARD in state:
                state.setdefault("forward", state.pop(SAVED_FORWARD))
            if _BASE in vars(type(module)):  # or someone has given it a further subclass, in which ours is now idle
                module.__class__ = getattr(module, _BASE)
