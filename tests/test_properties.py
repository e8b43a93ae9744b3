"""Random sequences of operations on every cache class, against plain lists of tensors."""

import copy
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from harness import close, decoder, full, static, step, tokens, uncached

import kvcompat

pytest.importorskip("hypothesis")
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

LAYERS = 2


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr("kvcompat.storage.layer.WORTH_SHARING", 4)


def reloaded(cache):
    with tempfile.TemporaryDirectory() as folder:
        cache.save(Path(folder) / "cache")
        return kvcompat.load(Path(folder) / "cache")


COPIES = st.sampled_from([copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), reloaded])


class Machine(RuleBasedStateMachine):
    """`held` is the reference: a tensor with rows on its first axis and tokens on its second, or None."""

    lossless = True

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cache, self.held, self.blocks = self.make(), None, []

    def filled(self):
        return self.held is not None

    def attempt(self, change, may_refuse):
        try:
            change()
        except kvcompat.CacheError:
            assert may_refuse
            return False
        return True

    @precondition(filled)
    @rule(length=st.integers(0, 45), negative=st.booleans())
    def crop(self, length, negative):
        excess = self.held.shape[1] - length
        if self.attempt(
            lambda: self.cache.crop(-excess) if negative and excess > 0 else self.cache.truncate(length),
            not self.lossless,
        ):
            self.held = self.held[:, :length] if length else None

    @rule()
    def reset(self):
        self.cache.reset()
        self.held = None

    @precondition(filled)
    @rule(picks=st.lists(st.integers(0, 7), min_size=1, max_size=4), reorder=st.booleans())
    def select(self, picks, reorder):
        picks = torch.tensor(picks) % len(self.held)
        (self.cache.reorder_cache if reorder else self.cache.batch_select_indices)(picks)
        self.held = self.held[picks]

    @precondition(lambda self: self.filled() and len(self.held) <= 2)
    @rule()
    def repeat(self):
        self.cache.batch_repeat_interleave(2)
        self.held = self.held.repeat_interleave(2, 0)

    @precondition(lambda self: not self.blocks)
    @rule(duplicate=COPIES)
    def duplicate(self, duplicate):
        original, self.cache = self.cache, duplicate(self.cache)
        original.reset()

    @rule()
    def enter_temporary(self):
        self.blocks.append((self.cache.temporary(), self.held))
        self.blocks[-1][0].__enter__()

    @precondition(lambda self: self.blocks)
    @rule()
    def leave_temporary(self):
        block, self.held = self.blocks.pop()
        block.__exit__(None, None, None)

    def extend(self, new):
        self.held = new if self.held is None else torch.cat([self.held.expand(len(new), *self.held.shape[1:]), new], 1)

    def rows(self, wanted):
        return wanted if self.held is None or len(self.held) == 1 else len(self.held)

    @invariant()
    def counts_tokens(self):
        assert self.cache.get_seq_length() == (self.held.shape[1] if self.filled() else 0)
        assert bool(self.cache) == self.filled()


class Tensors(Machine):
    """`held` is (rows, tokens, layers, 2, kv_heads, head_dim)."""

    tolerance, grows = 0, True

    def __init__(self):
        super().__init__()
        self.handed = []

    def shown(self, held, new):
        return held

    def expected(self, layer, side, new):
        return self.shown(self.held, new)[:, :, layer, side].transpose(1, 2)

    @rule(length=st.sampled_from([1, 1, 2, 7, 40]), rows=st.integers(1, 3), keep=st.booleans())
    def update(self, length, rows, keep):
        new = torch.randn(self.rows(rows), length, LAYERS, 2, 2, 4)
        self.extend(new)
        for layer in range(LAYERS):
            for side, got in enumerate(self.cache.update(*new[:, :, layer].permute(2, 0, 3, 1, 4), layer)):
                close(got, self.expected(layer, side, length), self.tolerance)
                if keep and self.grows:
                    self.handed.append((got, got.clone()))

    @precondition(Machine.filled)
    @rule(layer=st.integers(0, LAYERS - 1))
    def read(self, layer):
        close(self.cache.key_cache[layer], self.expected(layer, 0, 0), self.tolerance)
        close(self.cache.layers[layer].values, self.expected(layer, 1, 0), self.tolerance)

    @precondition(lambda self: self.filled() and self.lossless and not self.tolerance)
    @rule(layer=st.integers(0, LAYERS - 1))
    def assign(self, layer):
        self.held = self.held.clone()
        self.held[:, :, layer] += 1
        self.cache.key_cache[layer] = self.cache.key_cache[layer] + 1
        self.cache.layers[layer].values = self.cache.layers[layer].values + 1

    @invariant()
    def what_was_handed_out_is_unchanged(self):
        assert all(torch.equal(tensor, before) for tensor, before in self.handed)


def in_ring(self, held, new):
    return torch.cat([held[:, :2], held[:, 2:][:, -7:]], 1)


def in_window(self, held, new):
    return held[:, -(4 + max(new, 1)) :]


class Logits(Machine):
    """`held` is the tokens. In one layer, a token's logits depend only on the tokens that it can see."""

    lossless = False

    @rule(length=st.sampled_from([1, 1, 2, 12]), rows=st.integers(1, 3), seed=st.integers(0, 9))
    def feed(self, length, rows, seed):
        new = tokens(length, self.rows(rows), seed)
        before = self.cache.kept_positions(0) if self.filled() and hasattr(self.cache, "kept_positions") else None
        self.extend(new)
        close(step(self.model, new, self.cache)[:, -1], self.expected(before, length)[:, -1])


def sink_logits(self, before, length):
    return uncached(self.model, in_ring(self, self.held, 0))


def evicted_logits(self, before, length):
    total = self.held.shape[1]
    visible = (torch.arange(total) >= total - length).expand(len(self.held), 2, -1)
    if before is not None:
        visible = visible | (before[..., None] == torch.arange(total)).any(2)
    mask = torch.where(visible, 0.0, -1e9).repeat_interleave(2, 1)[:, :, None].expand(-1, -1, total, -1)
    return uncached(self.model, self.held, attention_mask=mask)


def run(base, make, **traits):
    machine = type(base.__name__, (base,), {"make": staticmethod(make), **traits})
    run_state_machine_as_test(machine, settings=settings(stateful_step_count=25))


@pytest.mark.parametrize("name", ["Cache", "DynamicCache", "DynamicCacheWithRepeat", "OffloadedCache"])
def test_growing(name):
    run(Tensors, getattr(kvcompat, name))


def test_encoder_decoder():
    run(Tensors, lambda: kvcompat.EncoderDecoderCache(kvcompat.DynamicCache(), kvcompat.DynamicCache()))


@full
def test_static():
    model = decoder()
    run(Tensors, lambda: static(model, 1024), grows=False)


@full
def test_static_sliding():
    model = decoder("Mistral", sliding_window=5)
    run(Tensors, lambda: static(model, 1024), grows=False, lossless=False, shown=in_window)


@full
def test_rolling():
    run(Tensors, lambda: kvcompat.RollingCache(9, 2), lossless=False, shown=in_ring)


@full
def test_quantized():
    run(Tensors, lambda: kvcompat.QuantizedCache(8, 4, 3), tolerance=0.03)


@full
def test_sink():
    model = kvcompat.attach(decoder(num_hidden_layers=1))
    run(Logits, lambda: kvcompat.SinkCache(9, 2), model=model, expected=sink_logits)


@full
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "kvzip", "keep": 0.5},
        {"method": "kvzip", "budget": 8},
        {"method": "h2o", "budget": 8},
        {"method": "snapkv", "budget": 8},
    ],
    ids=str,
)
def test_compressed(settings):
    model = decoder(num_hidden_layers=1)
    run(Logits, lambda: kvcompat.CompressedCache(model, **settings), model=model, expected=evicted_logits)
