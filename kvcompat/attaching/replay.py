"""`Replay`: the decoding steps of one `generate`, through a graph of the model's own `forward`.

Only two things ever produce a step's output: an ordinary pass, and a graph whose first replay agreed with one.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvcompat.adapters.inputs import CACHE_NAMES, FLASH_LENGTHS, PER_TOKEN_OUTPUTS, media_in
from kvcompat.adapters.native import map_tensors, tensors_in
from kvcompat.adapters.upstream import Inputs, Output
from kvcompat.attaching.attachment import AttachedModel
from kvcompat.caches.base import Cache
from kvcompat.caches.captured import CapturedStep
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.state import Step
from kvcompat.kernels import graphs
from kvcompat.kernels.operator import CannotCapture
from kvcompat.kernels.proof import TOLERANCE
from kvcompat.reuse.watch import Watch

PATIENCE = 8
"""How many decoding steps run eagerly first. A capture costs about as much, so a short text never pays for one."""
WORTH_IT = 4
"""After a graph that was replayed fewer times than this, the wait for the next one doubles."""

Pass = Callable[[ForwardContext, Step], Output]
"""Runs the model's `forward`."""


class Graph:
    """One step of a cache that lies where it does now, with inputs at fixed addresses."""

    def __init__(self, context: ForwardContext, cache: Cache) -> None:
        self.step = CapturedStep(cache.kv_state.stores(), len(context.tokens), context.tokens.device)
        self.inputs: Inputs = map_tensors(_frozen(context.inputs), torch.clone)
        self.replays = 0

    def load(self, context: ForwardContext, cache: Cache) -> bool:
        """Give it a step's inputs. False if the step is not of the kind that it was made for."""
        stores, inputs = cache.kv_state.stores(), _frozen(context.inputs)
        if not self.step.fits(stores, context.seen) or _outline(inputs) != _outline(self.inputs):
            return False
        self.step.prepare(stores, context.seen, context.inputs.get("attention_mask"))
        for name, fixed in self.inputs.items():
            if isinstance(fixed, Tensor):
                fixed.copy_(inputs[name])
        return True

    def run(self, context: ForwardContext, cache: Cache, forward: Pass) -> list[Tensor]:
        """The pass to record. The padding reaches attention through the step's batch, so the model gets no mask."""
        own = replace(context, inputs=dict(self.inputs), captured=self.step.batch, needs_backend=True)
        own.own_attention, own.lookahead = {}, []
        self.step.begin()
        output = forward(own, self.step)
        self.step.finish(cache.kv_state, own)
        if not isinstance(output, dict):
            raise CannotCapture("the model returns a tuple")
        self._template = output
        return _tensors_of(output)

    def capture(self, context: ForwardContext, cache: Cache, forward: Pass) -> None:
        device = context.tokens.device
        self._replay = graphs.CAPTURES[device.type](lambda: self.run(context, cache, forward), device)

    def replay(self) -> Output:
        """The output has tensors of its own, since the next replay overwrites the graph's."""
        tensors, output = iter(self._replay()), copy.copy(self._template)
        for name in [name for name in output if name not in CACHE_NAMES]:
            output[name] = map_tensors(output[name], lambda _: next(tensors).clone())
        self.replays += 1
        return output


class Replay:
    """It lasts as long as the call of `generate`, and the graph's memory with it."""

    def __init__(self, attached: AttachedModel) -> None:
        self.attached = attached
        self._graph: Graph | None = None
        self._patience = PATIENCE
        self._wait: float = PATIENCE
        self._calls: list[object] | None = None
        """What the audit of the last step listed, if the graph has yet to be captured."""
        self._is_audited = False

    def run(self, context: ForwardContext, cache: Cache, step: Step, forward: Pass) -> Output:
        """One pass, by the graph if it can be, and else as `forward(context, step)`."""
        if self._wait == torch.inf or not self._may_replay(context, cache):
            return forward(context, step)
        graph = self._graph
        if graph is not None and not graph.load(context, cache):  # the cache has grown, sealed or evicted
            self._patience = PATIENCE if graph.replays >= WORTH_IT else 2 * self._patience
            self._wait, graph = 0 if graph.replays >= WORTH_IT else self._patience, None
            self._graph = self._calls = None
        if graph is not None and graph.replays:
            output = graph.replay()
            for store in cache.kv_state.stores():
                store.tail.advance()
            return output
        self._wait -= 1
        replayed = None if self._wait >= 0 else self._first_replay(context, cache, forward)
        output = forward(context, step)
        if replayed is not None and not _agree(replayed, output, self.attached.model.dtype):
            self._give_up("differs from an ordinary step")
        return output

    def _may_replay(self, context: ForwardContext, cache: Cache) -> bool:
        attached, state, inputs = self.attached, cache.kv_state, context.inputs
        tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if tokens is None or tokens.shape[1] != 1 or tokens.device.type not in graphs.CAPTURES:
            return False
        return (
            context.seen >= max(context.prompt_length, 1)
            and context.is_private
            and not (context.backend_error or context.signature.prefix or attached.watch.offset_keepers)
            and attached.stable_positions == torch.inf
            and not (torch.is_grad_enabled() or torch.is_autocast_enabled(tokens.device.type) or context.model.training)
            and (mask is None or (isinstance(mask, Tensor) and mask.shape == (len(tokens), context.seen + 1)))
            and not (media_in(inputs) or attached.wants_attentions or any(map(inputs.get, PER_TOKEN_OUTPUTS)))
            and type(cache).update is Cache.update
            and cache.kv_policy.only_appends(state)
            and state.rows == len(tokens)
            and state.counted is None
            and not state.natives()
            and Watch.of(attached.model, inspect=False) is attached.watch  # a logits processor may add a hook
        )

    def _first_replay(self, context: ForwardContext, cache: Cache, forward: Pass) -> Output | None:
        """Take one step toward a graph, and return its first replay once there is one. The cache gains no token."""
        if (graph := self._graph) is None:
            try:
                graph = self._graph = Graph(context, cache)
            except CannotCapture:  # a tail that has just been sealed gets its room in the next step
                return None
            graph.load(context, cache)
        try:
            if not self._is_audited:
                audit, earlier = graphs.Audit(context.tokens.device), self._calls
                with audit:
                    graph.run(context, cache, forward)
                if earlier is None:
                    self._calls = audit.calls
                    return None
                if audit.calls != earlier:
                    raise CannotCapture("the model computes with its length as a Python number")
                self._is_audited, self._calls = True, None
            graph.capture(context, cache, forward)
            return graph.replay()
        except CannotCapture:
            self._give_up()
        except Exception as error:  # if the ordinary pass raises it too, the fault is the caller's
            self._give_up(f"failed ({error!r})")
        return None

    def _give_up(self, fault: str | None = None) -> None:
        self._graph, self._wait = None, torch.inf
        if fault:
            fix = "attach(model, fast=False) skips the attempt"
            warnings.warn(f"kvcompat's replay of a step {fault}, so steps run eagerly; {fix}", stacklevel=2)


def _frozen(inputs: Inputs) -> Inputs:
    """The inputs whose shapes and values do not follow the length."""
    return {name: each for name, each in inputs.items() if name != "attention_mask" and name not in FLASH_LENGTHS}


def _outline(inputs: Inputs) -> object:
    return map_tensors(inputs, lambda each: (each.shape, each.dtype, each.device))


def _tensors_of(output: Output) -> list[Tensor]:
    return tensors_in([each for name, each in output.items() if name not in CACHE_NAMES])


def _agree(replayed: Output, right: Output, dtype: torch.dtype) -> bool:
    found, expected, share = _tensors_of(replayed), _tensors_of(right), TOLERANCE.get(dtype, TOLERANCE[torch.float32])
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    limits = (share * float(each.float().nan_to_num(0, 0, 0).abs().max()) for each in expected)
    return all(
        torch.allclose(mine.float(), its.float(), rtol=0, atol=limit, equal_nan=True)
        for mine, its, limit in zip(found, expected, limits, strict=True)
    )
