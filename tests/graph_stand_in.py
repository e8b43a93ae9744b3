"""A stand-in for CUDA graphs on a CPU: a recorded list of ATen calls, replayed without the Python that made them.

As a CUDA graph does, it freezes numbers and addresses, fails when a value is read on the host, has no outputs until
its first replay, and writes every replay's outputs into the same tensors.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch


class StandIn:
    def __init__(self):
        self.captures = self.replays = 0

    def __call__(self, work, device):
        from torch.fx.experimental.proxy_tensor import make_fx

        work()
        # The tracer refuses `item` and `bool` itself, but would freeze a list in silence.
        with mock.patch.object(torch.Tensor, "tolist", _waits):
            graph = make_fx(lambda: work())()
        outputs = [torch.full_like(each, torch.nan if each.is_floating_point() else -1) for each in graph()]
        self.captures += 1

        def replay():
            self.replays += 1
            for output, new in zip(outputs, graph(), strict=True):
                output.copy_(new)
            return outputs

        return replay


def _waits(tensor, real=torch.Tensor.tolist):
    """Inside an operator the tracer is off: there the CPU stands for a kernel, which may read what it likes."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if get_proxy_mode() is not None:
        raise RuntimeError("a value was read on the host during a capture")
    return real(tensor)


@contextmanager
def replaying():
    """Inside, `attach(model, fast=True)` replays on a CPU, from the second decoding step. Yields the `StandIn`."""
    from kvcompat.attaching import replay
    from kvcompat.kernels import graphs

    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(graphs.CAPTURES, cpu=StandIn()))
        patches.enter_context(mock.patch.object(replay, "PATIENCE", 0))
        yield graphs.CAPTURES["cpu"]


@pytest.fixture
def replayed():
    with replaying() as stand_in:
        yield stand_in
