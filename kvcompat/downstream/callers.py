"""Who is calling. Where transformers and old code want different answers from one name, each gets its own."""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

import torch

from kvcompat.downstream.functions import is_third_party_module

_PLUMBING = (
    "accelerate.hooks",
    "kvcompat.downstream.",
    "torch._dynamo.",
    "torch.nn.modules.module",
    "torch.utils._contextlib",
    "transformers.modeling_layers",
    "transformers.utils.deprecation",
)


def calling_frame() -> FrameType | None:
    """The frame that called the running shim. A compiled graph has no frames to look at."""
    if torch.compiler.is_compiling():
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (_module(frame).startswith(_PLUMBING) or frame.f_code.co_name == "__getattribute__"):
        frame = frame.f_back
    return frame


def third_party_caller() -> FrameType | None:
    frame = calling_frame()
    return frame if frame is not None and is_third_party_module(_module(frame)) else None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def assigned_name(frame: FrameType | None) -> str | None:
    """The variable that will hold the result that the frame waits for."""
    step = None if frame is None else _next_step(frame.f_code, frame.f_lasti)
    if step is None or not step.opname.startswith("STORE_"):
        return None
    return str(step.argval[0] if isinstance(step.argval, tuple) else step.argval)


def values_unpacked(frame: FrameType | None) -> int | None:
    """How many values the frame takes from the result that it waits for: 3 in `a, b, c = f()`, else None."""
    step = None if frame is None else _next_step(frame.f_code, frame.f_lasti)
    return step.arg if step is not None and step.opname == "UNPACK_SEQUENCE" else None


def takes_second_item(frame: FrameType | None) -> bool:
    """Whether the frame waits in `f()[1]`."""
    step = None if frame is None else _next_step(frame.f_code, frame.f_lasti)
    return step is not None and step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and step.argval == 1


@lru_cache(maxsize=1024)
def _next_step(code: CodeType, offset: int) -> dis.Instruction | None:
    return next((step for step in dis.get_instructions(code) if step.offset > offset and step.opname != "CALL"), None)
