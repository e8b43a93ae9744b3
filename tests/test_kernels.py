"""Every attention backend against the reference."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import check, meaningful, plain_call, random_call
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode

from kvcompat.kernels import dispatch, reference, torch_backend
from kvcompat.storage.codec import Plain
from kvcompat.storage.span import Span

pytestmark = pytest.mark.filterwarnings("error:kvcompat")  # or a faulty kernel would hide behind torch's


@pytest.fixture(params=["torch", "fastest"])
def attend(request, monkeypatch):
    """`fastest` is Numba on a CPU and Triton on a GPU, where they are installed."""
    monkeypatch.setenv("KVCOMPAT_KERNELS", "torch" if request.param == "torch" else "")
    return dispatch.attend


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_every_layout(attend, target):
    for seed in range(120):
        check(attend, random_call(seed, *target))


@given(seed=st.integers(0, 2**32), dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
def test_any_layout(seed, dtype):
    for attend in (torch_backend.attend, dispatch.attend):
        check(attend, random_call(seed, dtype=dtype))


def test_long_prompts(target):
    for seed in range(30 if target.dtype == torch.float32 else 4):
        check(dispatch.attend, random_call(seed, *target, tokens=(150, 300, 420), longest=300))


def test_long_heads_and_padded_rows_on_several_threads(attend, three_threads):
    check(attend, plain_call(1, 3001))
    check(attend, plain_call(2, 9, starts=(0, 0), spans=(2600,)))
    check(attend, plain_call(1, 3000, starts=(2900, 0, 2000, 40, 2950), width=64))
    check(attend, plain_call(3, 3000, starts=(2900, 0, 3001), width=64))
    call, lengths = plain_call(1, 4, starts=(0, 0), spans=(900,), width=64), (900, 311)
    columns = torch.cat([torch.arange(length) for length in lengths])
    ragged = Span.of_runs(Plain(*torch.randn(2, 1211, 64)), lengths, 2, 0, 900, columns)
    check(attend, call._replace(kv=call.kv._replace(spans=(ragged,))))


class Watch(TorchDispatchMode):
    """Records the operators that run, and the largest tensor that one of them makes."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.append(operator.__name__)
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, torch.Tensor):
                self.largest = max(self.largest, each.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    "options",
    [{}, {"spans": (40,)}, {"starts": (0, 700)}, {"window": 300}, {"softcap": 5.0}, {"sinks": torch.ones(1)}],
    ids=str,
)
def test_a_prompt_takes_memory_in_proportion_to_its_tokens(options):
    def largest(tokens):
        call = plain_call(tokens, 100, heads=(1, 1), width=8, **options)
        with Watch() as watch:
            dispatch.attend(*call)
        return watch.largest

    check(dispatch.attend, plain_call(1100, 100, heads=(1, 1), width=8, **options))
    assert largest(4096) <= 2.1 * largest(2048)


def test_a_shared_ragged_span_needs_no_mask_for_each_token():
    call, columns = plain_call(500, 0, starts=(0, 0), spans=(2000,), width=8), torch.arange(2000)
    ragged = Span.of_runs(Plain(*torch.randn(2, 2000, 8)), (2000, 0), 2, 0, 2000, columns)
    call = call._replace(kv=call.kv._replace(spans=(ragged,)))
    with Watch() as watch:
        dispatch.attend(*call)
    assert watch.largest < 500 * 2000
    check(dispatch.attend, call)


def test_a_whole_prompt_is_one_causal_call(monkeypatch):
    calls = []
    monkeypatch.setattr("kvcompat.kernels.fused.sdpa", lambda *args, **rest: calls.append(rest) or sdpa(*args, **rest))
    dispatch.attend(*plain_call(1500, 0, starts=(0, 0)))
    assert calls == [{"is_causal": True, "scale": 0.25, "enable_gqa": True}]


@pytest.mark.parametrize("seed", range(40))
def test_gradients(seed):
    call = random_call(seed, tokens=(1, 3, 40, 140), longest=30)
    with torch.inference_mode():  # what this leaves in the spans must not get in the way
        dispatch.attend(*call._replace(batch=replace(call.batch)))
    plain = [each for span in call.kv.spans if isinstance(span.slots, Plain) for each in span.slots.read()]
    keys, values = call.kv.keys.clone(), call.kv.values.clone()
    leaves = [call.query, keys, values, *plain, *([] if call.sinks is None else [call.sinks])]
    leaves = [each.requires_grad_() for each in leaves[seed % 3 :]]
    call = call._replace(kv=call.kv._replace(keys=keys, values=values))
    with torch.enable_grad():
        losses = [attend(*call)[meaningful(call)].sin().sum() for attend in (dispatch.attend, reference.attend)]
        found, expected = (torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("query_dtype", [torch.float32, torch.bfloat16])
def test_autocast_and_mixed_dtypes(query_dtype):
    for seed in range(30):
        call = random_call(seed)
        expected, chosen = reference.attend(*call), meaningful(call)
        with torch.autocast("cpu", torch.bfloat16):
            output = dispatch.attend(*call._replace(query=call.query.to(query_dtype)))
        torch.testing.assert_close(output[chosen], expected[chosen].bfloat16(), atol=4e-2, rtol=4e-2)


def test_python_threads_share_spans(attend):
    calls = [random_call(seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: check(attend, call), [call for call in calls for _ in range(4)]))


def test_plans_keep_nothing_alive(attend):
    gc.disable()
    try:
        for seed in range(20):
            call = random_call(seed)
            attend(*call)
            batch, alive = call.batch, [weakref.ref(each) for each in (call.query, call.kv.keys, *call.kv.spans)]
            del call
            assert not any(each() is not None for each in alive)
            batch = weakref.ref(batch)
            assert batch() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize("value_width", [8, 16])
@pytest.mark.parametrize("shape", [None, (1, 1, 1), (2, 1, 1), (2, 1, 0), (1, 6, 0), (2, 6, 1)], ids=str)
def test_any_mask(shape, tokens, value_width, target):
    sizes = (2, 6, tokens, 8), (2, 2, 25, 8), (2, 2, 25, value_width)
    query, keys, values = (torch.randn(size).to(*target) for size in sizes)
    bias = shape and torch.randn(*shape[:2], shape[2] or tokens, 25, device=target.device)
    tolerance = 1e-5 if target.dtype == torch.float32 else 4e-2
    for mask in [bias, bias > -0.5] if shape else [None]:
        expected = sdpa(query.float(), keys.float(), values.float(), mask, scale=0.3, enable_gqa=True).transpose(1, 2)
        output = dispatch.attend_masked(query, keys, values, mask, 0.3)
        torch.testing.assert_close(output, expected.to(target.dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 4), ({"starts": (900, 0, 20, 500)}, 4), ({"window": 9}, 4), ({"spans": (30,) * 12, "starts": (0, 0)}, 12)],
    ids=str,
)
def test_a_decoding_step_makes_few_python_calls(attend, options, most):
    call, package, calls = plain_call(1, 1000, width=64, **options), str(Path(dispatch.__file__).parents[1]), []
    attend(*call)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        attend(*call)
    finally:
        sys.setprofile(None)
    assert 0 < sum(name.startswith(package) for name in calls) <= most
