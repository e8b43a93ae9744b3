"""The record of one process: a file with one line of JSON for each model call and each `generate`."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Summary(NamedTuple):
    """A tensor. Integers are whole; floats have a few statistics in place of their last dimension."""

    shape: tuple[int, ...]
    values: Array


class Event(NamedTuple):
    call: str  # such as `LlamaForCausalLM.generate`
    file: str
    line: int
    dtype: str
    weights: float  # a checksum
    inputs: dict[str, Summary]
    outputs: dict[str, Summary]


def encode(event: Event) -> str:
    def plain(summaries: dict[str, Summary]) -> dict[str, Any]:
        return {
            name: (shape, values.dtype.str, values.shape, base64.b64encode(values.tobytes()).decode())
            for name, (shape, values) in summaries.items()
        }

    return json.dumps((*event[:-2], plain(event.inputs), plain(event.outputs))) + "\n"


def read(path: Path) -> Iterator[Event]:
    def summaries(plain: dict[str, Any]) -> dict[str, Summary]:
        return {
            name: Summary(tuple(shape), np.frombuffer(base64.b64decode(data), dtype).reshape(kept))
            for name, (shape, dtype, kept, data) in plain.items()
        }

    if path.exists():
        with path.open(encoding="utf-8") as file:
            for line in file:
                if line.endswith("\n"):  # a killed process can leave half a line
                    call, place, number, dtype, weights, inputs, outputs = json.loads(line)
                    yield Event(call, place, number, dtype, weights, summaries(inputs), summaries(outputs))
