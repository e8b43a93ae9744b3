"""How much of kvcompat's Python a decoding step runs for each layer. That decides the speed of short contexts."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import transformers
from harness import CACHES, decoder, full, generate, step, tokens

import kvcompat

PACKAGE = str(Path(kvcompat.__file__).parent)
PLAIN = ("dynamic", "configured", "static")
SHALLOW, DEEP, STEPS = 2, 4, 7


def by_hand(model, cache, end_of_step):
    for ids in (tokens(26), *tokens(STEPS - 1).T[:, None]):
        step(model, ids, cache)
        end_of_step()


def in_generate(model, cache, end_of_step):
    processors = transformers.LogitsProcessorList([lambda _, scores: end_of_step() or scores])
    generate(model, tokens(26), cache, new=STEPS, logits_processor=processors)


def calls_of_a_step(loop, model, cache):
    """By function, in the step with the fewest. In the others a cache may grow, quantise or evict."""
    steps = [Counter()]

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            steps[-1][f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"] += 1

    sys.setprofile(profile)
    try:
        loop(model, cache, lambda: steps.append(Counter()))
    finally:
        sys.setprofile(None)
    return min(steps[1:-1], key=Counter.total)


@full
@pytest.mark.parametrize("loop", [by_hand, in_generate])
@pytest.mark.parametrize("attach", [False, True], ids=["alone", "attached"])
@pytest.mark.parametrize("name", [name for name in CACHES if name != "budget"] + ["large-budget"])
def test_calls_a_layer(name, attach, loop):
    """A budget of 8 tokens leaves no step between two evictions."""
    make = CACHES.get(name, lambda model: kvcompat.CompressedCache(model, "h2o", budget=24))
    counts = []
    for layers in (SHALLOW, DEEP):
        model = decoder(num_hidden_layers=layers)
        counts.append(calls_of_a_step(loop, model, make(kvcompat.attach(model) if attach else model)))
    counts[1].subtract(counts[0])
    each = {function: count / (DEEP - SHALLOW) for function, count in counts[1].items() if count}
    assert 0 < sum(each.values()) <= (12 if name in PLAIN else 25), each
