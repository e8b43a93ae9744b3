"""Many requests, and large ones. Work is counted, not timed."""

import gc
import sys
import tracemalloc

import pytest
import torch
from harness import CACHES, attached, every_cache, filled, full, generate, step, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvcompat

pytestmark = full


def live_tensor_bytes():
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # it keeps up to 4,096 names alive
    return kvcompat.storage.tensors.bytes_of(*(each for each in gc.get_objects() if type(each) is torch.Tensor))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["configured", "static", "sink", "budget"])
def test_memory_is_flat_over_a_thousand_requests(name):
    model = attached(num_hidden_layers=1)
    cache = CACHES[name](model)

    def serve(requests):
        for seed in requests:
            generate(model, tokens(10 + seed % 10, rows=1 + seed % 2, seed=seed), cache, new=2)
        return live_tensor_bytes()

    first = serve(range(100))
    serve(range(100, 800))
    tracemalloc.start()  # it is slow, and at first counts objects whose predecessors it never saw
    try:
        sizes = [(serve(range(start, start + 100)), tracemalloc.get_traced_memory()[0]) for start in (800, 900)]
    finally:
        tracemalloc.stop()
    assert sizes[1][0] <= first and sizes[1][1] - sizes[0][1] < 10_000


class Work(TorchDispatchMode):
    """Counts operations, and the numbers in the tensors that they make."""

    operations = numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operations += 1
        if not func.is_view:
            self.numbers += sum(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result


@every_cache
@pytest.mark.parametrize(("rows", "length"), [(10, 100), (1, 1000)])
def test_ten_times_the_size_costs_at_most_ten_times_as_much(make, rows, length):
    model = attached()

    def cost(rows, length):
        cache = make(model)
        if isinstance(cache, kvcompat.StaticCache):
            cache = kvcompat.StaticCache(model.config, rows, length + 8)
        filled(model, tokens(length, rows), cache)
        with Work() as work:
            for _ in range(8):
                step(model, tokens(1, rows), cache)
        return work.operations, work.numbers, cache.nbytes

    cost(rows, length)  # the first call of each shape class also checks the kernel against torch's
    for large, small in zip(cost(rows, length), cost(1, 100), strict=True):
        assert 0 < large <= 11 * small
