"""Random histories of a store, with no model: each token's keys are a hash of the text up to it."""

from itertools import accumulate, takewhile
from tempfile import TemporaryDirectory

import pytest
import torch
from harness import full

import kvcompat
from kvcompat.adapters.plan import Planned
from kvcompat.caches.store import pieces
from kvcompat.caches.store.tiers import cost
from kvcompat.reuse.fingerprint import Fingerprint

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
pytestmark = full
CPU, HUGE = torch.device("cpu"), 2**30

runs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 5, 90])), min_size=1, max_size=4)
texts = runs.map(lambda each: [token for token, count in each for _ in range(count)])
owners = st.sampled_from([(None, 0), (None, 0), (None, 0), ("a", 0), (None, 1)])
steps = st.lists(
    st.tuples(st.sampled_from([*["ask"] * 6, "restart", "kill", "flush", "lose", "swap"]), owners, texts),
    min_size=10,
    max_size=30,
)


def keys_of(owner, text):
    start = 2 * bool(owner[0]) + owner[1]
    hashes = list(accumulate(text, lambda total, token: (total * 31 + token + 1) % 65521, initial=start))[1:]
    return torch.tensor(hashes, dtype=torch.float32).view(1, 1, -1, 1).expand(1, 2, -1, 4)


def shared(text, other):
    return sum(takewhile(bool, map(int.__eq__, text, other)))


def new_cache(window):
    cache = kvcompat.DynamicCache()
    cache.kv_state.follow([Planned(), Planned(window)])
    return cache


def ask(store, owner, text, window):
    """Checks what the store has of the text, gives it the rest, and returns the length of the hit."""
    index, cache, keys = store.kv_index, new_cache(window), keys_of(owner, text)
    scope = index.scope(owner[0], Fingerprint({"the weights": str(owner[1])}, {}))
    codes, found = torch.tensor(text).numpy().tobytes(), None
    while found is None:
        hit = index.find(scope, codes, pieces.needs_of(cache.kv_state))
        found = index.read(cache.kv_state, scope, [hit], CPU)
    if hit.length:
        pieces.fill(cache.kv_state, found[0], hit.length, {}, in_place=True)
    for layer in (0, 1):
        if hit.length:
            first = cache.layers[layer].store.tail.first_visible(hit.length)
            held_keys, held_values = cache.layers[layer].store.read()
            assert torch.equal(held_keys, keys[:, :, first : hit.length] + layer)
            assert torch.equal(held_values, -held_keys)
        if hit.length < len(text):
            new = keys[:, :, hit.length :] + layer
            cache.layers[layer].store.append(new, -new)
    index.release(cache.kv_state)
    index.add(scope, codes, (), pieces.CacheRow(cache.kv_state, 0, 0))
    return hit.length


def check_books(store):
    tiers = store.kv_index.tiers
    nodes = {node for root in tiers.roots.values() for node in root.subtree()[1:]}
    assert nodes == {*tiers.main.held, *tiers.host.held, *tiers.saved}
    assert not tiers.main.held.keys() & tiers.host.held.keys()
    for memory in (tiers.main, tiers.host):
        assert sum(cost(node, piece) for node, (piece, _) in memory.held.items()) == memory.nbytes <= memory.limit
        held = [tensor for piece, _ in memory.held.values() for tensor in piece.tensors]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in held)
    assert tiers.folder is None or tiers.folder.nbytes <= tiers.max_disk_bytes
    return nodes


@hypothesis.given(steps, st.sampled_from([0, 9_000, 30_000, HUGE]), st.sampled_from([0, 12_000]))
def test_with_room_on_disk_a_hit_is_the_longest_prefix_and_each_is_held_once(steps, max_bytes, max_host_bytes):
    with TemporaryDirectory() as folder:
        store, asked = kvcompat.PrefixStore(max_bytes, folder, max_host_bytes=max_host_bytes), []
        for action, owner, text in steps:
            if action == "restart":
                store.close()
                store = kvcompat.PrefixStore(max_bytes, folder, max_host_bytes=max_host_bytes)
            longest = max((shared(text, its) for whose, its in asked if whose == owner), default=0)
            assert ask(store, owner, text, None) == longest
            asked.append((owner, text))
            prefixes = {(whose, *its[:stop]) for whose, its in asked for stop in range(1, len(its) + 1)}
            assert sum(node.stop - node.start for node in check_books(store)) == len(prefixes)


@hypothesis.given(
    steps,
    st.sampled_from([0, 9_000, 30_000, HUGE]),
    st.sampled_from([0, 12_000]),
    st.sampled_from([None, 10_000, 40_000, HUGE]),
    st.sampled_from([None, 4]),
)
def test_whatever_happens_a_hit_is_right_and_the_caps_hold(steps, max_bytes, max_host_bytes, max_disk_bytes, window):
    with TemporaryDirectory() as folder:

        def new_store():
            return kvcompat.PrefixStore(
                max_bytes, max_disk_bytes and folder, max_disk_bytes, max_host_bytes=max_host_bytes
            )

        store, other = new_store(), new_store()
        for action, owner, text in steps:
            if action in ("restart", "flush"):
                store.flush()
            if action in ("restart", "kill"):
                store = new_store()
            if action == "swap":
                store, other = other, store
            if action == "lose" and store.path and (paths := sorted(store.path.iterdir())):
                paths[len(text) % len(paths)].unlink()
            check_books(store)
            ask(store, owner, text, window)
            check_books(store)
            if max_bytes == HUGE:
                assert ask(store, owner, text, window) == len(text)
