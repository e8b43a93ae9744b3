"""Finds the first difference between the records of two runs. It holds one event of each at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from kvcompat.downstream.comparison.trace import Array, Event, Summary, read

# As a share of the largest value in the tensor, or of 1 if that is larger
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}
FLOAT32_TOLERANCE = 2e-4
_ALWAYS_PASSED = ("input_ids", "inputs_embeds", "decoder_input_ids", "labels", "pixel_values")


@dataclass(frozen=True)
class Difference:
    process: str
    number: int  # of the call in that process, from 1
    call: str
    file: str
    line: int
    message: str


class Comparison:
    def __init__(self, old: Path, new: Path, tolerance: float | None = None) -> None:
        self.forwards = self.generates = 0  # that were found the same
        self.gap = 0.0  # the largest difference between floats
        self._tolerance = tolerance
        self.difference = next(self._differences(old, new), None)

    def _differences(self, old: Path, new: Path) -> Iterator[Difference]:
        for process in sorted({path.name for folder in (old, new) for path in folder.iterdir()}):
            for number, (before, after) in enumerate(zip_longest(read(old / process), read(new / process)), 1):
                event = after or before
                for message in self._of_events(before, after):
                    yield Difference(process, number, event.call, event.file, event.line, message)
                self.forwards += event.call.endswith(".forward")
                self.generates += event.call.endswith(".generate")

    def _of_events(self, old: Event | None, new: Event | None) -> Iterator[str]:
        if old is None or new is None:
            yield f"only the {'new' if old is None else 'old'} run makes this call"
            return
        if old.call.rpartition(".")[2] != new.call.rpartition(".")[2]:
            yield f"the old run has {old.call} at this point"
        if old.dtype != new.dtype:
            yield f"the model was {old.dtype} and is {new.dtype}; pass torch_dtype to from_pretrained"
        tolerance = TOLERANCES.get(old.dtype, FLOAT32_TOLERANCE) if self._tolerance is None else self._tolerance
        for name in _ALWAYS_PASSED:
            if (name in old.inputs) != (name in new.inputs):
                yield f"only the {'old' if name in old.inputs else 'new'} run passes {name}"
        for name, before, after in _inputs(old, new):
            yield from (f"the input {name} {how}" for how in self._of_tensors(before, after, tolerance))
        if old.outputs and new.outputs and not old.outputs.keys() & new.outputs.keys():
            yield f"it returned {', '.join(old.outputs)} and returns {', '.join(new.outputs)}"
        cause = "" if np.isclose(old.weights, new.weights, 1e-6) else "; the model's weights differ too"
        for name in (name for name in old.outputs if name in new.outputs):
            before, after = old.outputs[name], new.outputs[name]
            if len(before.shape) == len(after.shape) == 3 and after.shape[1] != before.shape[1] and name == "logits":
                before, after = _last_tokens(before, after), _last_tokens(after, before)
            yield from (f"the output {name} {how}{cause}" for how in self._of_tensors(before, after, tolerance))

    def _of_tensors(self, old: Summary, new: Summary, tolerance: float) -> Iterator[str]:
        before, after = old.values, new.values
        are_floats = "f" in (before.dtype.kind, after.dtype.kind)
        if old.shape != new.shape:
            examples = "" if are_floats else f": {_excerpt(before, 0)}, now {_excerpt(after, 0)}"
            yield f"had the shape {list(old.shape)} and has {list(new.shape)}{examples}"
        elif before.dtype != after.dtype:
            yield f"held {before.dtype} and holds {after.dtype}"
        elif not are_floats:
            for first in np.flatnonzero(before != after)[:1]:
                place = [int(each) for each in np.unravel_index(first, old.shape)]
                yield f"differs from {place} on: {_excerpt(before, first)}, now {_excerpt(after, first)}"
        else:
            unequal = (before != after) & ~(np.isnan(before) & np.isnan(after))
            gap = float(np.abs(before[unequal] - after[unequal]).max(initial=0))
            allowed = tolerance * float(np.abs(before[np.abs(before) < 6e4]).max(initial=1))  # masked values aside
            if not gap <= allowed:
                yield f"differs by {gap:.3g}, where {allowed:.2g} is allowed"
            self.gap = max(self.gap, gap)


def _inputs(old: Event, new: Event) -> Iterator[tuple[str, Summary, Summary]]:
    """The inputs that both runs pass. Releases differ in whether `generate` or the model makes masks and positions."""
    for name in (name for name in old.inputs if name in new.inputs):
        before, after = old.inputs[name], new.inputs[name]
        if name.endswith(("attention_mask", "position_ids")) and not len(before.shape) == len(after.shape) == 2:
            continue
        mask = old.inputs.get(name.replace("position_ids", "attention_mask")) if "position_ids" in name else None
        if mask is not None and mask.values.dtype.kind == "i" and len(mask.shape) == 2:
            tokens = before.shape[1]
            if after.shape[1] == tokens <= mask.shape[1] and {before.shape[0], after.shape[0]} <= {1, mask.shape[0]}:
                real = mask.values[:, -tokens:] != 0  # the position of padding is arbitrary
                before, after = (Summary(real.shape, each.values * real) for each in (before, after))
        yield name, before, after


def _last_tokens(logits: Summary, other: Summary) -> Summary:
    """New releases compute only the logits that `generate` reads."""
    tokens = min(logits.shape[1], other.shape[1])
    return Summary((logits.shape[0], tokens, logits.shape[2]), logits.values[:, -tokens:])


def _excerpt(values: Array, start: int) -> str:
    shown = values.ravel()[start : start + 9].tolist()
    return f"[{', '.join(map(str, shown[:8]))}{', ...' if shown[8:] else ''}]"
