"""The Triton kernels without a GPU: interpreted against the reference, and compiled for sm_80 and sm_90.

Triton chooses its interpreter on import, so the interpreted tests run in a process of their own.
With a GPU, the CUDA cases of test_kernels.py run the compiled kernels.
"""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from harness import CACHES, attached, generate, left_padded, same, since, tokens
from kernel_cases import check, packed, plain_call, random_call

import kvcompat
from kvcompat.adapters.release import within
from kvcompat.kernels import dispatch, operator, reference
from kvcompat.kernels.proof import Backend

triton = pytest.importorskip("triton")
backend = pytest.importorskip("kvcompat.kernels.gpu.backend")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:kvcompat")]
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
compiled = pytest.mark.skipif(INTERPRETING, reason="needs Triton's compiler")
DTYPES = torch.float32, torch.bfloat16, torch.float16


def in_place(*call):
    """Fails if the kernel leaves the call to torch."""
    return backend.attend(*call)[0]


def check_once(call):
    output = in_place(*call)
    check(lambda *_: output, call)


@compiled
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestInterpreted"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and ("skipped" not in done.stdout or not within("4.53")), done.stdout[-6000:]


@pytest.mark.skipif(not INTERPRETING, reason="test_in_the_interpreter runs these")
class TestInterpreted:
    @pytest.fixture(autouse=True)
    def bfloat16_products(self, monkeypatch):
        """The interpreter holds bfloat16 as integers, and would multiply those."""
        from triton.runtime.interpreter import InterpreterBuilder

        def create_dot(self, first, second, *rest, original=InterpreterBuilder.create_dot):
            if first.dtype.is_bf16():
                first, second = (self.cast_impl(each, triton.language.float32) for each in (first, second))
            return original(self, first, second, *rest)

        monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)

    @pytest.mark.parametrize("seed", range(60))
    def test_every_layout(self, seed):
        call = random_call(seed, dtype=DTYPES[seed % 3], tokens=(1, 1, 2, 5))
        check_once(call._replace(kv=call.kv._replace(keys=call.kv.keys.contiguous())))

    @pytest.mark.parametrize("bits", [8, 4, 3, 2])
    def test_several_splits(self, bits):
        call = plain_call(2, 300, starts=(0, 170), spans=(530,), heads=(2, 1), width=80, window=800)
        check_once(packed(call, bits))

    def test_more_parts_and_lanes_than_a_tile(self):
        check_once(plain_call(1, 5, spans=(3,) * 18, heads=(1, 1), sinks=torch.ones(1)))
        check_once(plain_call(9, 5, starts=(0,) * 4, spans=(40,), heads=(2, 1)))

    def test_the_length_is_read_on_the_device(self):
        """The same call, as a graph would repeat it, while only `bounds` changes."""
        full = plain_call(1, 299, starts=(0, 60), spans=(20,), heads=(2, 1), window=250)
        for length in (70, 71, 200, 320):
            kv = full.kv._replace(keys=full.kv.keys[:, :, : length - 20], values=full.kv.values[:, :, : length - 20])
            right = reference.attend(*full._replace(kv=kv, batch=replace(full.batch, length=length)))
            full.batch.bounds[:, 1] = length
            torch.testing.assert_close(in_place(*full), right)

    @pytest.fixture
    def as_on_a_gpu(self, monkeypatch):
        monkeypatch.delenv("KVCOMPAT_KERNELS", raising=False)
        monkeypatch.setitem(dispatch.BACKENDS, "cpu", replace(dispatch.BACKENDS["cuda"], proven=set()))

    @since("4.53")
    @pytest.mark.parametrize("name", ["dynamic", "static", "keep-bits"])
    def test_it_serves_a_replay(self, name, as_on_a_gpu, replayed, monkeypatch):
        """Once the kernel is proven, no call reads the length on the host."""
        model, ids = attached(num_hidden_layers=1), left_padded(tokens(14), tokens(9, seed=2))
        right = generate(kvcompat.attach(model, fast=False), ids, CACHES[name](model), new=6)
        same(generate(kvcompat.attach(model, fast=True), ids, CACHES[name](model), new=6), right)
        monkeypatch.setattr(operator, "_live", None)
        same(generate(model, ids, CACHES[name](model), new=6), right)
        assert replayed.replays >= 2 * 3

    def test_it_serves_a_compiled_step(self, as_on_a_gpu):
        query, keys, values = torch.randn(2, 4, 1, 8), *torch.randn(2, 2, 2, 40, 8)
        mask = (torch.rand(2, 1, 1, 40) < 0.6) & (torch.arange(40) < 30)
        mask[..., 29] = True
        right = dispatch.attend_masked(query, keys, values, mask, 0.3)
        keys[:, :, 30:] = torch.nan
        for _ in ("proof", "proven"):
            torch.testing.assert_close(operator.attend_compiled(query, keys, values, mask, 0.3), right)
        assert dispatch.BACKENDS["cpu"].proven

    def test_it_passes_its_proof(self, monkeypatch):
        monkeypatch.delenv("KVCOMPAT_KERNELS", raising=False)
        monkeypatch.setitem(dispatch.BACKENDS, "cpu", Backend("Triton", backend.__name__, in_float32=False))
        for dtype in DTYPES:
            check(dispatch.attend, packed(plain_call(1, 9, spans=(40,), dtype=dtype), 4))
        assert len(dispatch.BACKENDS["cpu"].proven) == 3


def launches(call, monkeypatch):
    """The kernels that the backend would launch, with their arguments by name."""
    found = []
    for kernel in (backend.kernel.attend_split, backend.kernel.merge):

        def record(*args, grid, warmup, kernel=kernel, **named):
            found.append((kernel, dict(zip(kernel.arg_names, args, strict=False)) | named))

        monkeypatch.setattr(kernel, "run", record)
    in_place(*call)
    return found


def build(kernel, arguments, capability):
    """As a launch would, with aligned addresses and strides, under which Triton pipelines its loads."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        integer = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (integer and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if isinstance(value, torch.Tensor) or (integer and value % 16 == 0):
            aligned[index,] = [["tt.divisibility", 16]]
    options = {name: value for name, value in arguments.items() if name not in signature}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def with_everything():
    call = packed(plain_call(4, 9, (0, 3), (40,), width=80, dtype=torch.float16, window=30, softcap=30.0), 3)
    spans = (replace(call.kv.spans[0], columns=torch.arange(40).repeat(2)),)
    call.batch.non_pad_mask = call.batch.padding_mask()
    return call._replace(kv=call.kv._replace(spans=spans, shift=(0, 3)), sinks=torch.ones(4))


CALLS = {
    "shared": lambda: plain_call(1, 9, (0,) * 16, (40,), heads=(32, 8), width=128, dtype=torch.bfloat16),
    "four bits": lambda: packed(plain_call(1, 9, spans=(40,), heads=(32, 8), width=128, dtype=torch.bfloat16), 4),
    "widest": lambda: plain_call(4, 9, heads=(8, 1), width=256),
    "everything": with_everything,
}


@compiled
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", CALLS)
def test_it_compiles(name, capability, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found = launches(CALLS[name](), monkeypatch)
    assert len(found) >= 2
    for kernel, arguments in found:
        binary = build(kernel, arguments, capability)
        assert binary.asm["cubin"] and binary.metadata.shared <= 99 * 1024  # the limit of sm_86 and sm_89


def test_a_gpu_uses_it_only_when_asked(target, monkeypatch):
    if target.device != "cuda":
        pytest.skip("concerns CUDA")
    monkeypatch.delenv("KVCOMPAT_KERNELS", raising=False)
    for fast in (False, True):
        monkeypatch.setitem(dispatch.BACKENDS, "cuda", Backend("Triton", backend.__name__, in_float32=False))
        call = random_call(0, *target, tokens=(1,))
        kv = call.kv._replace(keys=call.kv.keys.contiguous())
        check(dispatch.attend, call._replace(kv=kv, batch=replace(call.batch, fast=fast)))
        assert bool(dispatch.BACKENDS["cuda"].proven) == fast
