"""Saving and loading."""

import json
import os
import random
import subprocess
import sys
import zlib

import pytest
import saved
import torch
from harness import (
    attached,
    close,
    count_tokens,
    decoder,
    every_cache,
    filled,
    full,
    generate,
    generates_right,
    left_padded,
    linear_hybrid,
    since,
    static,
    step,
    tokens,
    uncached,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvcompat
from kvcompat import CacheError, DynamicCache
from kvcompat.caches import files

every_format = pytest.mark.parametrize("folder", [saved.FOLDER / "format1", saved.FOLDER / "format2"], ids=["1", "2"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


@every_cache
@pytest.mark.parametrize("length", [0, 14])
def test_round_trip(make, length, path, target):
    model, ids = target.put(decoder()), tokens(20).to(target.device)
    cache = make(model)
    if length:
        step(model, ids[:, :length], cache)
    cache.save(path)
    loaded = kvcompat.load(path, device=target.device)
    assert type(loaded) is type(cache) and loaded.nbytes <= cache.nbytes
    close(step(model, ids[:, length:], loaded), step(model, ids[:, length:], cache), 1e-5)


SAVED = [(1, name) for name in sorted(load_file(saved.FOLDER / "format1" / "next-logits.safetensors"))]
SAVED += [(2, name) for name in saved.KINDS]


@pytest.mark.parametrize(
    ("version", "name"),
    [pytest.param(*each, marks=() if each[1] in ("base", "dynamic", "repeat") else full) for each in SAVED],
)
def test_every_format_always_opens(version, name):
    folder = saved.FOLDER / f"format{version}"
    cache = kvcompat.load(folder / f"{name}.safetensors")
    got = saved.feed(saved.model_for(name), cache, saved.IDS[:, 16:])
    close(got, load_file(folder / "next-logits.safetensors")[name])


@full
@pytest.mark.parametrize("name", ["configured", "keep", "sink"])
@every_format
def test_a_prompt_saved_on_another_release_is_reused(name, folder):
    model = kvcompat.attach(saved.model_for(name))
    generate(model, tokens(3), kvcompat.load(folder / f"{name}.safetensors"), new=1)  # a SinkCache probes the model
    fed = count_tokens(model)
    got = generate(model, saved.IDS, kvcompat.load(folder / f"{name}.safetensors"), new=1)
    close(got.scores[0], load_file(folder / "next-logits.safetensors")[name][:, 0])
    assert fed == [1]


@full
def test_a_shared_prefix_stays_shared(path):
    model, cache = attached(), DynamicCache()
    ids = left_padded(*(torch.cat([tokens(300), tokens(length, seed=length)], 1) for length in (2, 3, 4)))
    ids = torch.cat([generate(model, ids, cache).sequences, tokens(2, rows=3)], 1)
    cache.save(path)
    assert path.stat().st_size < 1.5 * 300 * 256
    generates_right(model, ids, kvcompat.load(path), decoder())


@since("5.14")
def test_linear_attention_state(path):
    model, ids = linear_hybrid(), tokens(7)
    filled(model, ids[:, :6], DynamicCache(config=model.config)).save(path)
    cache = kvcompat.load(path)
    close(step(model, ids[:, 6:], cache), uncached(model, ids)[:, 6:])
    cache.reset()
    close(step(model, tokens(3, rows=2), cache), uncached(model, tokens(3, rows=2)))


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"num_key_value_heads": 4}])
@pytest.mark.parametrize("attach", [False, pytest.param(True, marks=full)])
def test_a_cache_of_another_shape_is_refused_at_its_first_use(path, changes, attach):
    filled(decoder(), tokens(6), DynamicCache()).save(path)
    cache, model = kvcompat.load(path), attached(**changes) if attach else decoder(**changes)
    with pytest.raises(CacheError, match="shape"):
        generate(model, tokens(9), cache)
    assert cache.get_seq_length() == 6


def rewritten(path, change=lambda outline: None, **metadata):
    """Edit the file, and give it a right checksum."""
    with safe_open(path, "pt") as file:
        outline, tensors = (
            json.loads(file.metadata()["cache"]),
            [file.get_tensor(str(index)).clone() for index in range(len(file.keys()))],
        )
    change(outline)
    text = json.dumps(outline)
    checksum = zlib.crc32(text.encode())
    for tensor in tensors:
        checksum = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode() + tensor.numpy().tobytes(), checksum)
    metadata = {"kvcompat": str(files.FORMAT), "cache": text, "crc32": f"{checksum:08x}", **metadata}
    save_file({str(index): tensor for index, tensor in enumerate(tensors)}, path, metadata)


DAMAGE = {
    "No such file": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "checksum": lambda path: path.write_bytes(path.read_bytes()[:-2] + b"??"),
    "header claims": lambda path: path.write_bytes((2**60).to_bytes(8, "little") + b"{}"),
    "not a saved cache": lambda path: torch.save(torch.ones(2), path),
    "not a cache that kvcompat saved": lambda path: save_file({"weight": torch.ones(2)}, path),
    "newer format 3": lambda path: rewritten(path, kvcompat="3"),
    "description": lambda path: rewritten(path, lambda outline: outline.update({"class": "Other"})),
    "allocation": lambda path: rewritten(path, lambda outline: outline["settings"].update(max_cache_len=2**50)),
}


@full
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_by_name(path, cause):
    model = decoder()
    filled(model, tokens(6), static(model)).save(path)
    DAMAGE[cause](path)
    with pytest.raises(CacheError, match=f"cache.safetensors.*{cause}"):
        kvcompat.load(path)


@full
def test_random_damage_is_refused_or_harmless(path):
    chance, original = random.Random(0), (saved.FOLDER / "format2" / "keep-bits.safetensors").read_bytes()
    right, refused = (
        kvcompat.load(saved.FOLDER / "format2" / "keep-bits.safetensors").layers[1].store.spans[0].slots.read(),
        0,
    )
    for _ in range(300):
        data, start = bytearray(original), chance.randrange(len(original))
        data[start : start + chance.choice([0, 1, 1, 1, 50])] = chance.choice([chance.randbytes(1), b"9", b""])
        path.write_bytes(data)
        try:
            got = kvcompat.load(path).layers[1].store.spans[0].slots.read()
        except CacheError:
            refused += 1
        else:
            assert all(map(torch.equal, got, right))
    assert refused > 250


KILLED = """
import os, sys, torch, kvcompat
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
os.fsync = lambda descriptor: os._exit(9)
cache = kvcompat.DynamicCache()
cache.update(torch.ones(1, 1, 99, 8), torch.ones(1, 1, 99, 8), 0)
cache.save(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["unnamed", "named"])
def test_a_save_that_is_killed_leaves_the_old_file_and_no_draft(path, draft, monkeypatch):
    filled(decoder(), tokens(6), DynamicCache()).save(path)
    assert subprocess.run([sys.executable, "-c", KILLED, path, draft], cwd=saved.FOLDER.parent).returncode == 9
    assert kvcompat.load(path).get_seq_length() == 6
    if draft == "named" or not hasattr(os, "O_TMPFILE"):  # then a later save removes the draft
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        [left] = set(path.parent.iterdir()) - {path}
        os.utime(left, (0, 0))
        DynamicCache().save(path)
    assert list(path.parent.iterdir()) == [path]


def test_saving_over_a_file_keeps_its_mode_and_the_cache_loaded_from_it(path):
    model, ids = decoder(), tokens(7)
    filled(model, ids[:, :6], DynamicCache()).save(path)
    path.chmod(0o600)
    cache = kvcompat.load(path)
    DynamicCache().save(path)
    assert os.name == "nt" or path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]
    close(step(model, ids[:, 6:], cache), uncached(model, ids)[:, 6:])
    with pytest.raises(CacheError, match="cannot write"):
        cache.save(path.parent / "missing" / "cache")


def test_a_policy_that_load_would_not_know_is_refused(path):
    class Own(DynamicCache):
        policy_class = type("OwnPolicy", (DynamicCache.policy_class,), {})

    cache = Own()
    cache.kv_configure(Own.policy_class())
    with pytest.raises(CacheError, match="policy of its own"):
        cache.save(path)
