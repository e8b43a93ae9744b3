"""Models on several devices or in several processes, and caches in host memory."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from harness import decoder, every_cache, full, generate, generates_right, left_padded, same, since, tokens

import kvcompat


@full
@every_cache
def test_device_map(make, target, tmp_path):
    """One layer is on the CPU beside a GPU, or else on disk, which takes the same hooks of accelerate."""
    pytest.importorskip("accelerate")
    if target.dtype != torch.float32:
        pytest.skip("devices round differently in half precision")
    decoder().save_pretrained(tmp_path / "model")
    near, far = (0, "cpu") if target.device == "cuda" else ("cpu", "disk")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"), near)
    spread = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map={**places, "model.layers.1": far}, offload_folder=tmp_path / "offloaded"
    )
    whole, ids = decoder().to(target.device), left_padded(tokens(14), tokens(9, seed=2)).to(target.device)
    for prepare in (lambda model: model, kvcompat.attach):
        same(*(generate(prepare(model), ids, make(model), num_beams=2) for model in (spread, whole)))


@since("5.0")
@pytest.mark.slow
def test_tensor_parallelism(tmp_path):
    pytest.importorskip("accelerate")
    decoder().save_pretrained(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("tensor_parallel.py")
    done = subprocess.run([*torchrun, "--nproc-per-node=2", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]


@full
@pytest.mark.parametrize(
    "make",
    [
        lambda model: kvcompat.OffloadedCache(),
        lambda model: kvcompat.DynamicCache(config=model.config, offloading=True),
        lambda model: kvcompat.OffloadedStaticCache(model.config, 2, 32),
        lambda model: kvcompat.StaticCache(model.config, max_cache_len=32, offloading=True),
    ],
)
def test_offloaded_layers_rest_in_host_memory(make, target):
    if target.dtype != torch.float32:
        pytest.skip("the conformance suite covers half precision")
    model = target.put(decoder())
    cache = make(model)
    generates_right(model, tokens(9).to(target.device), cache, num_beams=2)
    assert [layer.keys.device.type for layer in cache.layers] == ["cpu", "cpu"]
