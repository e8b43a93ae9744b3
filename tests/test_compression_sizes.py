"""`ratio` gives the size that it names, and `budget` holds within a long prompt."""

import pytest
import torch
from harness import Target, close, count_tokens, decoder, filled, full, generate, left_padded, same, since, step, tokens

from kvcompat import CompressedCache
from kvcompat.attaching.step import Runner
from kvcompat.compression.methods import METHODS

pytestmark = full


def wide(width=64, dtype=torch.float32, family="Llama", **changes):
    return Target("cpu", dtype).put(decoder(family, head_dim=width, **changes))


def times_smaller(cache, token_layers, width=64):
    return token_layers * 2 * 2 * width * 2 / cache.nbytes


@pytest.mark.parametrize("ratio", [1.5, 4, 20, 27])
@pytest.mark.parametrize(
    ("width", "dtype", "length"),
    [(64, torch.bfloat16, 400), (64, torch.float32, 160), (8, torch.float32, 400), (160, torch.float16, 300)],
    ids=str,
)
def test_a_ratio_is_met(ratio, width, dtype, length):
    model = wide(width, dtype)
    cache = filled(model, tokens(length), CompressedCache(model, "matching", ratio=ratio))
    assert times_smaller(cache, 2 * length, width) == pytest.approx(ratio, rel=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_a_ratio_is_met_by_each_method_in_each_row(method):
    model, ids = wide(), left_padded(tokens(400), tokens(250, seed=2))
    cache = filled(model, ids, CompressedCache(model, method, ratio=20), attention_mask=(ids != 0).long())
    cache.batch_select_indices([1])
    assert times_smaller(cache, 2 * 250) == pytest.approx(20, rel=0.05)


def test_a_ratio_is_met_with_wide_scales():
    model = wide()
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 1e6
        layer.self_attn.k_proj.weight.data *= 1e6
    cache = filled(model, tokens(400), CompressedCache(model, "matching", ratio=27))
    assert cache.layers[0].store.spans[0].slots.key_scale.dtype == torch.float32
    assert times_smaller(cache, 2 * 400) == pytest.approx(27, rel=0.05)


@since("4.53")
def test_a_ratio_counts_only_what_a_sliding_layer_would_hold():
    model = wide(family="Mistral", sliding_window=201)
    cache = filled(model, tokens(500), CompressedCache(model, "matching", ratio=8))
    assert times_smaller(cache, 2 * 200) == pytest.approx(8, rel=0.05)


def test_a_ratio_chooses_the_bits_unless_they_are_given():
    model = wide()
    assert [CompressedCache(model, ratio=ratio).bits for ratio in (2, 4, 20, 27)] == [None, 8, 4, (4, 3)]
    cache = filled(model, tokens(400), CompressedCache(model, ratio=10, bits=8))
    assert cache.bits == 8 and times_smaller(cache, 2 * 400) == pytest.approx(10, rel=0.05)


def test_a_prompt_too_short_for_its_ratio_keeps_a_token_in_each_head():
    model = wide()
    cache = filled(model, tokens(10), CompressedCache(model, ratio=40))
    assert (cache.kept_positions(0) >= 0).tolist() == [[[True], [True]]]


@pytest.mark.parametrize("method", METHODS)
def test_a_long_prompt_never_takes_three_times_the_budget(method, monkeypatch):
    model, peaks, call = decoder(), [], Runner._call
    cache = CompressedCache(model, method, budget=64)

    def measured(*arguments):  # when a pass has appended its tokens, and before it evicts
        output = call(*arguments)
        peaks.append(cache.nbytes)
        return output

    monkeypatch.setattr(Runner, "_call", measured)
    generate(model, tokens(640), cache, new=2)
    assert 64 * 256 < max(peaks) < 3 * 64 * 256
    assert cache.get_seq_length() == 641


@pytest.mark.parametrize("method", ["matching", "snapkv", "streaming"])
def test_generate_equals_the_same_chunks_fed_by_hand(method):
    model, ids = decoder(), tokens(150)
    by_hand = CompressedCache(model, method, budget=64)
    right = [step(model, chunk, by_hand) for chunk in ids.split([6] + [16] * 9, 1)][-1][:, -1]
    close(generate(model, ids, CompressedCache(model, method, budget=64), new=1).scores[0], right)


@pytest.mark.parametrize(("budget", "bits", "short"), [(40, None, 21), (40, 4, 33), (520, None, 135)])
def test_whole_chunks_of_padding_change_nothing(budget, bits, short):
    model, row = decoder(), tokens(short)
    padded = torch.nn.functional.pad(row, (budget // 2 + 20, 0))
    got, right = (
        torch.stack(generate(model, ids, CompressedCache(model, "matching", budget=budget, bits=bits)).scores)[:, -1]
        for ids in (torch.cat([padded, tokens(padded.shape[1], seed=2), padded]), row)
    )
    close(got, right)
    close(
        torch.stack(generate(model, padded, CompressedCache(model, "matching", budget=budget, bits=bits)).scores)[:, 0],
        right,
    )


@since("4.52")
def test_the_caller_may_choose_the_chunks():
    model = decoder()
    cache, fed = CompressedCache(model, "knorm", budget=32), count_tokens(model)
    generate(model, tokens(150), cache, new=1, prefill_chunk_size=60)
    assert fed == [30, 60, 60]


def test_a_hook_sees_the_whole_prompt():
    model, ids, seen = decoder(), tokens(100), []
    right = filled(model, ids, CompressedCache(model, "knorm", budget=32)).kept_positions(1)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    generate(model, ids, cache := CompressedCache(model, "knorm", budget=32), new=1)
    assert seen == [100] and torch.equal(cache.kept_positions(1), right)


def test_a_prompt_that_rescales_its_positions_is_one_pass():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    model, ids = decoder(max_position_embeddings=64, rope_scaling=rope), tokens(100)
    same(generate(model, ids, CompressedCache(model, "knorm", budget=32), new=1), generate(model, ids, new=1))
