"""Records the outermost model calls and each `generate` of this process, on any release."""

import itertools
import multiprocessing
import os
import threading
import traceback
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import GenerationMixin, PreTrainedModel

from kvcompat.downstream.comparison.seeding import seed_initialisation
from kvcompat.downstream.comparison.summaries import summaries
from kvcompat.downstream.comparison.trace import Event, Summary, encode
from kvcompat.downstream.functions import is_third_party_module, traits
from kvcompat.downstream.patches import Patches

_lock = threading.Lock()
_inside = threading.local()
_checksums: WeakKeyDictionary[Any, float] = WeakKeyDictionary()


def record(folder: str) -> None:
    patches = Patches()
    seed_initialisation(patches)
    patches.wrap(PreTrainedModel, "__call__", partial(_recorded, folder, "forward"))
    patches.wrap(GenerationMixin, "generate", partial(_recorded, folder, "generate"))


@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
def _recorded(folder: str, method: str, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(_inside, method, False):
        return original(model, *args, **kwargs)
    # The arguments of `generate` reach the model, and are compared there.
    named = dict(zip(traits(model.forward).parameters, args, strict=False)) | kwargs if method == "forward" else {}
    inputs = summaries(named)
    setattr(_inside, method, True)
    try:
        result = original(model, *args, **kwargs)
    finally:
        setattr(_inside, method, False)
    _write(folder, method, model, inputs, result)
    return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _write(folder: str, method: str, model: Any, inputs: dict[str, Summary], result: Any) -> None:
    if isinstance(result, tuple | list):
        result = {f"output {index}": value for index, value in enumerate(result)}
    elif not isinstance(result, Mapping):
        result = {"sequences" if method == "generate" else "output 0": result}
    frames = ((frame.f_globals.get("__name__", ""), frame.f_code, line) for frame, line in traceback.walk_stack(None))
    callers = [(code.co_filename, line) for module, code, line in frames if is_third_party_module(module)]
    file, line = next((each for each in callers if "site-packages" not in each[0]), ("<unknown>", 0))
    dtype = str(model.dtype).removeprefix("torch.")
    event = Event(f"{type(model).__name__}.{method}", file, line, dtype, _checksum(model), inputs, summaries(result))
    with _lock, _trace_file(folder, os.getpid()).open("a", encoding="utf-8") as trace:
        trace.write(encode(event))


@cache
def _trace_file(folder: str, pid: int) -> Path:
    """A name that the same process has in the other run too."""
    process = "".join(filter(str.isalnum, multiprocessing.current_process().name))
    stem = f"rank {os.environ['RANK']}" if os.environ.get("RANK", "").isdecimal() else process
    for number in itertools.count(1):
        try:
            (path := Path(folder, stem if number == 1 else f"{stem} {number}")).touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return path


def _checksum(model: Any) -> float:
    """Of the weights at the first call. It only explains a difference, so the start of each weight is enough."""
    if model not in _checksums:
        plain = (each for each in model.parameters() if type(each) is torch.nn.Parameter and not each.is_meta)
        _checksums[model] = sum(float(each.detach().flatten()[:1024].float().square().sum()) for each in plain)
    return _checksums[model]
