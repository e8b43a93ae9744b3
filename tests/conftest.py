import importlib.util
import os
import warnings

import pytest
import torch
from graph_stand_in import replayed  # noqa: F401 - a fixture
from harness import COUNTED, Target

import kvcompat

DTYPES = ("float32", "bfloat16", "float16")

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=25, derandomize=True, **common)
    settings.register_profile("thorough", max_examples=1000, **common)
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, the CUDA cases without CUDA")
    parser.addoption("--download", action="store_true", help="run the tests that download pretrained models")
    parser.addoption("--install", action="store_true", help="run the suite with kvcompat.install() active")


def pytest_runtest_setup(item):
    if item.get_closest_marker("download") and not item.config.getoption("--download"):
        pytest.skip("downloads a model; pass --download")


@pytest.fixture(params=[f"{device}-{dtype}" for device in ("cpu", "cuda") for dtype in DTYPES])
def target(request):
    """Each device and precision."""
    device, dtype = request.param.split("-")
    if device == "cuda" and not torch.cuda.is_available():
        if request.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but CUDA is not available")
        pytest.skip("CUDA is not available")
    return Target(device, getattr(torch, dtype))


def counting_embedding(ids, weight, *args, embedding=torch.nn.functional.embedding, **kwargs):
    if not torch.compiler.is_compiling():
        for fed in COUNTED.get(id(weight), (None, ()))[1]:
            fed.append(ids.numel())
    return embedding(ids, weight, *args, **kwargs)


@pytest.fixture(autouse=True)
def defaults(request, monkeypatch):
    torch.manual_seed(0)
    COUNTED.clear()
    monkeypatch.setattr(torch.nn.functional, "embedding", counting_embedding)
    with torch.no_grad(), warnings.catch_warnings():
        # The suite passes `past_key_values=`, the one name that every release takes.
        warnings.filterwarnings("ignore", message=".*past_key_values.*")
        warnings.filterwarnings("error", message="kvcompat's")  # or a faulty kernel would hide behind torch's
        if request.config.getoption("--install") and request.path.parent.name == "tests":
            with kvcompat.install():
                yield
        else:
            yield
