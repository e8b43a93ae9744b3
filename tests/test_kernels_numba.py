"""What is particular to the Numba kernel, and the proof that every compiled kernel goes through."""

import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from kernel_cases import check, packed, plain_call, random_call
from torch.profiler import profile

from kvcompat.kernels import dispatch, reference
from kvcompat.kernels.proof import Backend
from kvcompat.storage.span import Span

backend = pytest.importorskip("kvcompat.kernels.cpu.backend", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("error:kvcompat")
TESTS = Path(__file__).parent


def in_place(*call):
    """Fails if the kernel leaves the call to torch."""
    return backend.attend(*call)[0]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("KVCOMPAT_KERNELS", raising=False)
    monkeypatch.setitem(dispatch.BACKENDS, "cpu", Backend("Numba", backend.__name__, in_float32=True))
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_takes_every_layout(dtype, threads):
    calls = [random_call(seed, dtype=dtype, longest=400) for seed in range(1000, 1040 if threads == 1 else 1012)]
    for call in calls:
        if call.kv.keys.stride(3) == 1:
            torch.set_num_threads(threads)
            output = in_place(*call)
            torch.set_num_threads(1)
            check(lambda *_, output=output: output, call)


@pytest.mark.parametrize("width", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 16])
def test_head_counts_and_widths(group, width):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        call = plain_call(1, 70, spans=(150,), heads=(2 * group, 2), width=width, dtype=dtype)
        check(in_place, call)
    for bits in (8, 4, 3, 2):
        check(in_place, packed(plain_call(1, 3, spans=(150,), heads=(group, 1), width=width), bits))


def test_padding_and_what_is_before_the_window_are_never_read():
    call = plain_call(1, 300, starts=(0, 250, 131), window=200)
    expected = reference.attend(*call)
    for row, start in enumerate((101, 250, 131)):
        call.kv.keys[row, :, :start] = call.kv.values[row, :, :start] = torch.nan
    torch.testing.assert_close(in_place(*call), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_large_scores_stay_finite_and_nan_stays_nan(dtype):
    call = plain_call(1, 200, dtype=dtype)._replace(scale=1e4)
    check(in_place, call)
    call.kv.keys[0, 0, 150, 3] = torch.nan
    assert in_place(*call).isnan().all(3).flatten().tolist() == [True, True, False, False]


def test_a_packed_step_allocates_only_its_output():
    call = packed(plain_call(1, 8, spans=(500,), width=64, dtype=torch.bfloat16), 4)
    dispatch.attend(*call)
    with profile(profile_memory=True) as recorded:
        output = dispatch.attend(*call)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events()) == output.nbytes


def test_a_span_that_moved_to_shared_memory():
    call = plain_call(1, 8, spans=(5000,))
    check(in_place, call)
    call.kv.spans[0].slots.keys.share_memory_().neg_()
    check(in_place, call)


def test_shapes_that_do_not_fit_are_not_read():
    call = plain_call(1, 8, spans=(20,))
    (span,) = call.kv.spans
    too_long, too_narrow = replace(span, lengths=(20, 21)), Span.of(*torch.randn(2, 1, 2, 20, 8), 0)
    for change in ({"spans": (too_long,)}, {"spans": (too_narrow,)}, {"keys": call.kv.keys[:, :, 1:]}):
        assert backend.attend(*call._replace(kv=call.kv._replace(**change))) is None


def wrong(*call):
    output, shape_class = backend.attend(*call)
    return output.flip(2), shape_class


def failing(*call):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize(("kernel", "reason"), [(wrong, "differs from torch's"), (failing, "no such instruction")])
def test_a_faulty_kernel_gives_way_and_says_so_once(kernel, reason):
    dispatch.BACKENDS["cpu"].load().kernel = kernel
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in (16, 32):
            check(dispatch.attend, plain_call(1, 40, width=width))
    assert len(caught) == 1 and reason in str(caught[0].message)


def test_each_shape_class_is_proven_once(monkeypatch):
    plain, compared = dispatch.torch_backend.attend, []
    monkeypatch.setattr(dispatch.torch_backend, "attend", lambda *call: compared.append(call[0].shape) or plain(*call))
    for past, width in ((40, 16), (41, 16), (41, 32), (42, 16)):
        check(dispatch.attend, plain_call(1, past, width=width))
    assert [shape[3] for shape in compared] == [16, 32]


def test_the_callers_fault_does_not_count_against_the_kernel():
    call = plain_call(1, 40)
    with pytest.raises(TypeError):
        dispatch.attend(*call._replace(scale="large"))
    assert dispatch.BACKENDS["cpu"].kernel is backend.attend


def test_it_can_be_switched_off(monkeypatch):
    dispatch.BACKENDS["cpu"].load().kernel = failing
    monkeypatch.setenv("KVCOMPAT_KERNELS", "torch")
    check(dispatch.attend, plain_call(1, 40))


def run(program, package=TESTS.parent, **environment):
    start = f"import sys; sys.path[:0] = {[str(package), str(TESTS)]}\n"
    start += "import torch\nfrom kernel_cases import *\nfrom kvcompat.kernels import dispatch\n"
    command = [sys.executable, "-W", "error::UserWarning", "-c", start + program]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_without_numba():
    run("""
assert "numba" not in sys.modules
sys.modules["numba"] = None
check(dispatch.attend, plain_call(1, 40))
assert dispatch.BACKENDS["cpu"].kernel is None
""")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_second_process_loads_it_from_disk_and_can_fork():
    run("""
import os, signal
from kvcompat.kernels.cpu import backend
assert backend._compiled_attend.cache_hits and backend._compiled_work.cache_hits
torch.set_num_threads(2)
call = plain_call(1, 4000)
expected = dispatch.attend(*call)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(not torch.allclose(dispatch.attend(*call), expected, atol=1e-6))
assert os.waitpid(child, 0)[1] == 0
""")


@pytest.mark.slow
@pytest.mark.skipif(backend.simd.LANES != 16, reason="the other tests run this variant")
def test_avx2_with_no_folder_to_write_to(tmp_path):
    """A file is where each folder would be, because permissions do not hold back root."""
    shutil.copytree(TESTS.parent / "kvcompat", tmp_path / "kvcompat", ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "kvcompat/kernels/cpu/__pycache__"
    blocked.touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    program = """
for seed in range(90):
    check(dispatch.attend, random_call(seed, dtype=(torch.float32, torch.bfloat16, torch.float16)[seed % 3]))
assert len(dispatch.BACKENDS["cpu"].proven) > 40 and sys.modules["kvcompat.kernels.cpu.simd"].LANES == 8
"""
    run(program, tmp_path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c", **folders)
