"""Models on several devices or in several processes, and caches in host memory."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from harness import (
    close,
    decoder,
    every_cache,
    filled,
    full,
    generate,
    generates_right,
    left_padded,
    same,
    since,
    step,
    tokens,
)

import kvcompat
from kvcompat.storage import transfer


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


every_offloading_cache = pytest.mark.parametrize(
    "make",
    [
        lambda model: kvcompat.OffloadedCache(),
        lambda model: kvcompat.DynamicCache(config=model.config, offloading=True),
        lambda model: kvcompat.OffloadedStaticCache(model.config, 2, 32),
        lambda model: kvcompat.StaticCache(model.config, max_cache_len=32, offloading=True),
    ],
)


@full
@every_offloading_cache
def test_offloaded_layers_rest_in_host_memory(make, target):
    if target.dtype != torch.float32:
        pytest.skip("the conformance suite covers half precision")
    model = target.put(decoder())
    cache = make(model)
    generates_right(model, tokens(9).to(target.device), cache, num_beams=2)
    assert [layer.keys.device.type for layer in cache.layers] == ["cpu", "cpu"]
    assert target.device == "cpu" or all(layer.keys.is_pinned() for layer in cache.layers)


class SlowLink:
    """Stands for a side stream: a copy is taken when it starts, and is NaN until it has been waited for."""

    def __init__(self):
        self.events = []

    def upload(self, pair):
        self.events.append("upload")
        on_the_way, targets = [each.clone() for each in pair], [torch.full_like(each, torch.nan) for each in pair]

        def arrive():
            self.events.append("arrive")
            return tuple(target.copy_(source) for target, source in zip(targets, on_the_way, strict=True))

        return arrive

    def download(self, pair):
        self.events.append("download")
        return tuple(each.clone() for each in pair)


@pytest.fixture
def link(monkeypatch):
    link = SlowLink()
    monkeypatch.setitem(transfer.LINKS, "cpu", lambda device: link)
    return link


@full
@every_offloading_cache
def test_the_next_layer_travels_while_one_computes(make, link):
    model = decoder(num_hidden_layers=3)
    generates_right(model, left_padded(tokens(9)), make(model), num_beams=2)
    cache = filled(model, tokens(9), make(model))
    link.events.clear()
    step(model, tokens(1), cache)
    assert link.events == ["upload", *["arrive", "upload", "download"] * 2, "arrive", "download"]
    assert cache.kv_state.prefetch is None


@full
@every_offloading_cache
def test_a_write_to_a_layer_that_is_on_its_way_is_kept(make, link):
    def logits(cache):
        def edit(*_):
            cache.layers[1].values.neg_()

        model = decoder()
        filled(model, tokens(9), cache)
        model.model.layers[1].register_forward_pre_hook(edit)
        return step(model, tokens(1), cache)

    close(logits(make(decoder())), logits(kvcompat.DynamicCache()), 1e-5)
