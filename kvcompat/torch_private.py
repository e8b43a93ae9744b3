"""Every private interface of torch that kvcompat uses. Each is probed for, and has a safe answer without it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor

try:
    from torch.utils import _pytree
except ImportError:  # then caches cannot be the inputs of an exported program
    _pytree = None  # type: ignore[assignment]


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


_use_count = _find("_C._storage_Use_Count")
_tracing_state = _find("_C._get_tracing_state")
_is_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor")
_graph_task = _find("_C._current_graph_task_id")
_assert_async = _find("_assert_async")

flash_attention_cpu: Any = _find("_scaled_dot_product_flash_attention_for_cpu")
"""Attention that also returns each query's log-sum-exp; None if torch has no such kernel."""
efficient_attention_cuda: Any = _find("_scaled_dot_product_efficient_attention")
flash_attention_cuda: Any = _find("_scaled_dot_product_flash_attention")

KEEPS_ASSERTIONS = _assert_async is not None and torch.__version__ >= "2.13"
"""Whether `assert_in_graph` survives compilation. Inductor leaves it out in torch 2.6."""


def holders(tensor: Tensor) -> float:
    """How many tensors, this one included, refer to its memory. Infinite if torch does not say."""
    storage = tensor.untyped_storage()
    return float("inf") if _use_count is None else _use_count(storage._cdata) - 1


def version(tensor: Tensor) -> int:
    """How often the tensor or a view of it was written in place. Inference tensors do not count."""
    try:
        return tensor._version
    except (RuntimeError, AttributeError):
        return 0


def is_traced(tensor: Tensor) -> bool:
    """Whether a tracer or a function transform follows this tensor. Neither can follow a write through an alias."""
    return (
        torch.compiler.is_compiling()
        or (type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter)
        or _tracing_state is None
        or _is_wrapped is None
        or _tracing_state() is not None
        or _is_wrapped(tensor)
    )


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. Its programs must run without kvcompat, so where torch does not say, yes."""
    return not hasattr(torch.compiler, "is_exporting") or torch.compiler.is_exporting()


def backward_pass() -> int:
    """The number of the backward pass that is running, or -1."""
    return -1 if _graph_task is None else int(_graph_task())


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Fail without waiting for the device. See `KEEPS_ASSERTIONS`."""
    if _assert_async is not None:
        torch._assert_async(condition, message)


def mark_static_address(tensor: Tensor) -> None:
    """Let CUDA graphs write to the tensor in place. Without the mark they copy it, which is only slower."""
    if (mark := _find("_dynamo.mark_static_address")) is not None:
        mark(tensor)


def is_compiled(module: torch.nn.Module, forward: Any = None) -> bool:
    """Whether the module, the `forward` that is set on it, or this other `forward`, went through `torch.compile`."""
    for each in (vars(module).get("forward"), forward):
        while each is not None and not hasattr(each, "_torchdynamo_orig_callable"):
            each = getattr(each, "__wrapped__", None)
        if each is not None:
            return True
    return vars(module).get("_compiled_call_impl") is not None


_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}
"""The attributes in which torch keeps a module's children, weights and hooks."""


def hook_tables(module: torch.nn.Module | None) -> list[dict[int, Callable[..., object]]]:
    """The live tables of a module's forward hooks or, for None, of those that apply to every module."""
    owner, prefix = (torch.nn.modules.module, "_global") if module is None else (module, "")
    # Without the tables, assume a hook of unknown origin.
    return [vars(owner).get(prefix + name, {0: print}) for name in _HOOKS]


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Tensor | None], dict[str, Tensor | None]]:
    """A module's own parameters and buffers. The public iterators take ten times as long."""
    state = vars(module)
    if "_parameters" in state and "_buffers" in state:
        return state["_parameters"], state["_buffers"]
    return dict(module.named_parameters(recurse=False)), dict(module.named_buffers(recurse=False))


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """A module's own children, also those that are set to None."""
    return vars(module).get("_modules") or dict(module.named_children())


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Whether a buffer is saved with the weights."""
    return buffer not in vars(module).get("_non_persistent_buffers_set", ())


def structure(states: list[dict[str, Any]]) -> object:
    """For the `vars` of modules, something that changes when a child or hook does, or a weight is written in place."""

    def items(name: str) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, filter(None, map(itemgetter(name), states))))

    try:
        hooks = [list(map(id, items(name))) for name in _HOOKS], [list(table) for table in hook_tables(None)]
        weights = list(filter(partial(is_not, None), items("_parameters")))
        writes = 0 if weights and weights[0].is_inference() else sum(map(attrgetter("_version"), weights))
        return hooks, list(map(id, items("_modules"))), writes, weights and weights[0].dtype
    except (KeyError, AttributeError, RuntimeError):
        return object()  # which equals nothing


def register_pytree(
    kind: type, flatten: Callable[[Any], tuple[list[Tensor], str]], unflatten: Callable[[list[Tensor], str], object]
) -> None:
    """Let `torch.export` take objects of this class as inputs, and return them."""

    def with_keys(thing: object) -> tuple[list[tuple[Any, Any]], str]:
        tensors, context = flatten(thing)
        return [(_pytree.SequenceKey(index), tensor) for index, tensor in enumerate(tensors)], context

    if _pytree is not None:
        _pytree.register_pytree_node(
            kind,
            flatten,
            lambda tensors, context: unflatten(list(tensors), context),
            serialized_type_name=f"kvcompat.{kind.__name__}",
            flatten_with_keys_fn=with_keys,
        )
