"""Find the code in a model that is not its own: hooks, replaced methods, patched functions and unknown modules.

Such code may depend on anything, and may count on seeing every row, token and step.
"""

import itertools
import secrets
import sys
import types
import weakref
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch import nn

from kvcompat import torch_private
from kvcompat.adapters import attention, models
from kvcompat.reuse.hashing import text_digest

SAVED_FORWARD = "_kvcompat_forward"
"""Where `attach` keeps a `forward` that had been set on the model object."""

_LIBRARIES = frozenset({"torch", "transformers", "transformers_modules", "kvcompat", "accelerate", "peft", "timm"})
_LIBRARIES |= {"bitsandbytes", "torchao", "compressed_tensors", "optimum", "hqq", "awq", "gptqmodel", "liger_kernel"}
_LIBRARIES |= {"kernels", "flash_attn", "fla", "mamba_ssm", "causal_conv1d", "triton", "einops", "numpy"}
_LIBRARIES |= {"huggingface_hub", "typing_extensions", *sys.stdlib_module_names}
# The hooks and wrappers that only move, shard, collect or compile. PEFT's are not among them: they act on single rows.
_HARMLESS = ("accelerate.", "torch._dynamo.", "torch.distributed.", "transformers.distributed", "kvcompat.")
_HARMLESS += ("transformers.utils.", "transformers.modeling_utils", "transformers.integrations.tensor_parallel")  # type: ignore[assignment]

_PROCESS = secrets.token_hex(8)
_SERIALS: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
_COUNTER = itertools.count()


class Inspection(NamedTuple):
    """What `inspect` has found."""

    user_code: str | None
    """The first piece of users' code, in words."""
    identity: str
    """A digest of all of it. It differs between processes for anything that may have state."""
    has_compiled_parts: bool


def _parts(function: object) -> Iterator[object]:
    """A callable and all that it is known to wrap, from the outside in."""
    for _ in range(64):
        if function is None or isinstance(function, nn.Module):
            return
        if isinstance(function, partial):
            yield from _parts(function.func)
        else:
            yield function
        unwrapped = getattr(function, "__dict__", {}).get("__wrapped__")
        function = function.__func__ if isinstance(function, types.MethodType) else unwrapped


def wraps(wrapper: object, function: object) -> bool:
    return any(part is function for part in _parts(wrapper))


def _home(part: object) -> str:
    """The module in which the code was written, whatever `functools.wraps` has named it."""
    function = part.__func__ if isinstance(part, types.MethodType) else part
    if isinstance(function, types.FunctionType):
        return str(function.__globals__.get("__name__"))
    return (function if isinstance(function, type) else type(function)).__module__


def _is_library(function: object) -> bool:
    return all(_home(part).partition(".")[0] in _LIBRARIES for part in _parts(function))


def _is_harmless_hook(hook: object) -> bool:
    return all(_home(part).startswith(_HARMLESS) for part in _parts(hook))


def _only_wraps(module: nn.Module, forward: object) -> bool:
    """Whether a `forward` that was set on the module is that of its class, within harmless wrappers."""
    for part in _parts(forward):
        if isinstance(part, types.MethodType) and part.__self__ is module:
            return any(part.__func__ is vars(kind).get("forward") for kind in type(module).__mro__)
        if not _home(part).startswith(_HARMLESS):
            return False
        # The wrapper of tensor parallelism does not set `__wrapped__`.
        if isinstance(part, types.FunctionType) and "original_forward" in (names := part.__code__.co_freevars):
            return _only_wraps(module, (part.__closure__ or ())[names.index("original_forward")].cell_contents)
    return False


def _identity(code: object) -> object:
    if isinstance(code, types.MethodType):
        return _identity(code.__self__), _identity(code.__func__)
    if isinstance(code, types.FunctionType) and not (code.__closure__ or code.__defaults__ or code.__kwdefaults__):
        constants = [each for each in code.__code__.co_consts if not isinstance(each, types.CodeType)]
        return code.__qualname__, code.__code__.co_code, code.__code__.co_names, constants
    try:
        return _PROCESS, _SERIALS.setdefault(code, next(_COUNTER))
    except TypeError:  # it cannot be told from another at the same address, so it is never the same
        return _PROCESS, next(_COUNTER)


def _functions_of(kind: type) -> Iterator[tuple[str, object]]:
    """A class's `forward`, and the methods and the functions of its file that it calls, directly or not."""
    methods = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    todo = [(f"{kind.__name__}.forward", each) for base in kind.__mro__[:-2] if (each := vars(base).get("forward"))]
    seen = set()
    while todo:
        name, function = todo.pop()
        yield name, function
        for part in _parts(function):
            if isinstance(part, types.FunctionType) and part not in seen and _is_modelling_code(part):
                seen.add(part)
                for called in part.__code__.co_names:
                    target = part.__globals__.get(called, methods.get(called))
                    todo += [(called, each) for each in _as_functions(target)]


def _as_functions(target: object) -> list[object]:
    """What a name runs when it is called. With `kernels` installed, some functions are turned into modules."""
    if isinstance(target, nn.Module):
        forward = type(target).forward
        candidates: list[object] = [forward, *(cell.cell_contents for cell in forward.__closure__ or ())]
    else:
        candidates = [target]
    return [each for each in candidates if isinstance(each, types.FunctionType | partial)]


def _is_modelling_code(function: types.FunctionType) -> bool:
    return _home(function).startswith(("transformers.models.", "transformers_modules.", "peft.tuners."))


def _in_module(module: nn.Module, path: str) -> Iterator[tuple[str, object]]:
    if _home(type(module)).startswith("torch._dynamo."):
        return
    for table in torch_private.hook_tables(module):
        yield from ((f"a hook on {path}", hook) for hook in list(table.values()) if not _is_harmless_hook(hook))
    state = vars(module)
    for name in state.keys() - torch_private.MODULE_INTERNALS:
        value = state[name]
        if name in ("forward", SAVED_FORWARD, "_old_forward"):
            if not _only_wraps(module, value):
                yield f"the replaced forward of {path}", value
        elif name == "_hf_hook":
            hooks = getattr(value, "hooks", [value])
            yield from ((f"a hook on {path}", hook) for hook in hooks if not _home(hook).startswith(_HARMLESS))
        elif callable(value) and "generat" not in name and not _is_library(value):
            yield f"{path}.{name}", value


def inspect(model: nn.Module) -> Inspection:
    found: list[tuple[str, object]] = [
        ("a hook on every module", hook)
        for table in torch_private.hook_tables(None)
        for hook in list(table.values())
        if not _is_harmless_hook(hook)
    ]
    kinds, compiled = set(), False
    for name, module in model.named_modules():
        found += _in_module(module, name or type(model).__name__)
        compiled = compiled or torch_private.is_compiled(module, vars(module).get(SAVED_FORWARD))
        if type(module) not in kinds:
            kinds.add(type(module))
            functions = list(_functions_of(type(module)))
            if attention.uses_interface(module):
                chosen = models.implementation(module.config)
                functions.append((f"the attention function {chosen!r}", attention.registered(chosen)))
            found += [(f"the code of {label}", each) for label, each in functions if not _is_library(each)]
    # A name is taken from its layer's number on, so that a model and its base model give the same digest.
    identity = text_digest(sorted(repr((short_name(label), _identity(code))) for label, code in found))
    return Inspection(found[0][0] if found else None, identity, compiled)


def short_name(path: str) -> str:
    """A module's or weight's name without the prefixes that differ between releases and between a model's heads."""
    names = [name for name in path.split(".") if name != "_orig_mod"]
    numbered = next((index for index, name in enumerate(names) if name.isdigit()), len(names) - 1)
    return ".".join(names[max(numbered - 1, 0) :])
