"""A model with a `PrefixStore`, beside an untouched twin that judges each of its answers."""

import pytest
import torch
from harness import PAD, count_tokens, decoder, generate, linear_hybrid, same, tokens

import kvcompat
from kvcompat.adapters import upstream

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4
"""Of `harness.decoder`: layers, keys and values, heads, their width, and float32."""


def after(ids, length, seed=0):
    return torch.cat([ids, tokens(length, seed=50 + seed)], 1)


def linear():
    if not hasattr(upstream.LinearLayer, "update_conv_state"):
        pytest.skip("this release keeps such states in a cache class of the model's own")
    return linear_hybrid()


class Served:
    def __init__(self, build=decoder, store=None, **changes):
        self.model, self.reference, self.settings = build(**changes), build(**changes), store or {}
        self.fed, self.last = count_tokens(self.model), None
        self.open()

    def open(self):
        self.store = kvcompat.PrefixStore(**self.settings)
        kvcompat.attach(self.model, store=self.store)

    def restart(self):
        self.store.close()
        self.open()

    @staticmethod
    def cache_of(output):
        return next(each for each in output.values() if isinstance(each, kvcompat.Cache))

    def ask(self, ids, computes=None, namespace=None, uncached=True, new=5, **options):
        """Checks the logits, and that the model was fed `computes` tokens of the prompt. Returns the sequences."""
        options["suppress_tokens"] = [PAD]  # which the next turn would mask
        plain = {name: each for name, each in options.items() if not name.startswith(("cache_", "prompt_lookup"))}
        right = generate(self.reference, ids, new=new, use_cache=not uncached, **plain)
        earlier = len(self.fed)
        got = generate(self.model, ids, new=new, namespace=namespace, **options)
        same(got, right)
        if computes is not None:
            assert sum(self.fed[earlier : len(self.fed) - new + 1]) == computes
        self.last = self.cache_of(got)
        return got.sequences
