"""What a function says about the release that it was written for.

Old code carries no version number. It is recognised by where it is defined, the parameters that it takes and the
names that it uses. "Third-party" means defined outside transformers and the libraries that merely wrap its functions.
"""

import dis
import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

_LIBRARIES = frozenset(
    {"accelerate", "builtins", "huggingface_hub", "kernels", "kvcompat", "peft", "torch", "transformers"}
)
CACHE_NAMES = ("past_key_value", "past_key_values", "layer_past", "cache", "cache_params")


def is_third_party_module(name: str) -> bool:
    return name.partition(".")[0] not in _LIBRARIES


def is_third_party_class(cls: type) -> bool:
    return is_third_party_module(cls.__module__)


def defined_by_third_party(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__ if is_third_party_class(base))


@dataclass(frozen=True)
class Traits:
    is_third_party: bool = False
    parameters: tuple[str, ...] = ()
    takes_any_keyword: bool = True
    names: frozenset[str] = frozenset()  # the globals, attributes and keywords in the body
    indexed: frozenset[str] = frozenset()  # the variables that the body indexes or unpacks

    @property
    def cache_name(self) -> str | None:
        return next((name for name in CACHE_NAMES if name in self.parameters), None)

    def takes(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.parameters


_known: WeakKeyDictionary[FunctionType, Traits] = WeakKeyDictionary()


def traits(target: Any) -> Traits:
    function = _innermost(target)
    if function is None:
        return Traits()
    if function not in _known:
        _known[function] = Traits()  # a function can be in its own closure
        _known[function] = _read(function)
    return _known[function]


def enclosed(target: Any) -> list[Any]:
    """The functions that a wrapper holds on to."""
    function, held = _innermost(target), []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the cell is empty
            held.append(cell.cell_contents)
    held.append(getattr(function, "__wrapped__", None))
    return [value for value in held if isinstance(value, FunctionType | MethodType | partial)]


def _innermost(target: Any) -> FunctionType | None:
    """Look through methods, partials and the libraries' decorators, but not through a third-party wrapper."""
    while True:
        if isinstance(target, MethodType | staticmethod | classmethod):
            target = target.__func__
        elif isinstance(target, FunctionType) and _is_third_party(target):
            return target
        elif hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        elif isinstance(target, partial):
            target = target.func
        else:
            return target if isinstance(target, FunctionType) else None


def _is_third_party(function: FunctionType) -> bool:
    return is_third_party_module(function.__globals__.get("__name__", ""))


def _read(function: FunctionType) -> Traits:
    code = function.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = tuple(name for name in named if name != "self")
    any_keyword, names, indexed = bool(code.co_flags & inspect.CO_VARKEYWORDS), _names(code), _indexed(code)
    if any_keyword and not set(parameters) & set(CACHE_NAMES):
        # A wrapper that hands its arguments on takes what the function inside it takes.
        inner = next((inner for inner in map(traits, enclosed(function)) if inner.cache_name), None)
        if inner is not None:
            parameters, any_keyword = inner.parameters, inner.takes_any_keyword
            names, indexed = names | inner.names, inner.indexed
    return Traits(_is_third_party(function), parameters, any_keyword, names, indexed)


def _names(code: CodeType) -> frozenset[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names(constant)
        elif isinstance(constant, tuple):
            names |= {keyword for keyword in constant if isinstance(keyword, str)}
    return frozenset(names)


def _indexed(code: CodeType) -> frozenset[str]:
    return frozenset(
        load.argval if isinstance(load.argval, str) else load.argval[-1]
        for load, then in pairwise(dis.get_instructions(code))
        if load.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        and (then.opname == "UNPACK_SEQUENCE" or (then.opname.startswith("LOAD_") and type(then.argval) is int))
    )
