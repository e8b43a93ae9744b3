"""The tensor-level parts of the method `matching`: the sample of queries, the refit, the rounding and the scores."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from kvcompat.compression import matching
from kvcompat.compression.matching import fit, sample_queries
from kvcompat.compression.scorers import consensus
from kvcompat.storage.codec import BITS, Packed, Plain, QuantConfig

HEADS, SLOTS, WIDTH, SCALE = 3, 120, 16, 0.25
FOUR_BITS = QuantConfig(4, 4, 16, 1)
configs = pytest.mark.parametrize("config", [None, FOUR_BITS], ids=["plain", "packed"])


class Layer(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    kept: Tensor

    def counts(self):
        return self.kept.sum(1).tolist()

    def unfitted(self, config=None):
        keys, values = self.keys[self.kept], self.values[self.kept]
        return Plain(keys, values) if config is None else Packed.of(keys, values, self.counts(), config)

    def error(self, slots):
        """The mean squared error of the heads' outputs, if they hold `slots` in place of all keys and values."""
        heads = zip(self.queries, *(each.split(self.counts()) for each in slots.read()), strict=True)
        outputs = torch.stack([weights(queries, keys) @ values.cpu().double() for queries, keys, values in heads])
        return float((outputs - weights(self.queries, self.keys) @ self.values.cpu().double()).square().mean())


def weights(queries, keys):
    return (queries.cpu().double() @ keys.cpu().double().mT * SCALE).softmax(-1)


def layer(seed=0, counts=(40, 25, 10), value_width=WIDTH):
    """As in a real model, the queries lie near a subspace. `seed` changes only which of them are drawn."""
    torch.manual_seed(100)
    keys, values = torch.randn(HEADS, SLOTS, WIDTH), torch.randn(HEADS, SLOTS, value_width)
    kept = torch.rand(HEADS, SLOTS).argsort(1) < torch.tensor(counts)[:, None]
    subspace = torch.randn(HEADS, 4, WIDTH) / 2
    torch.manual_seed(seed)
    return Layer(torch.randn(HEADS, 400, 4) @ subspace + torch.randn(HEADS, 400, WIDTH) / 20, keys, values, kept)


def ridge_solution(queries, keys, values, original, kept, frozen=0):
    """One head's new values, from least squares in float64 with a row of the ridge for each of them."""
    targets = weights(queries, keys[original]) @ values[original].double()
    design, start, fixed = weights(queries, keys[kept]), values[kept].double(), int(kept[:frozen].sum())
    pull = torch.eye(len(start) - fixed).double() * matching.RIDGE**0.5
    wanted = torch.cat([targets - design[:, :fixed] @ start[:fixed], pull @ start[fixed:]])
    return torch.linalg.lstsq(torch.cat([design[:, fixed:], pull]), wanted).solution.float()


def assert_same(first, second):
    for one, other in zip(first.read(), second.read(), strict=True):
        assert torch.equal(one, other)


@pytest.mark.parametrize("value_width", [WIDTH, 6])
def test_values_solve_the_ridge_regression(value_width):
    given = layer(value_width=value_width)
    slots, everything = fit(*given, SCALE), torch.ones(SLOTS, dtype=torch.bool)
    expected = [ridge_solution(*head, everything, kept) for *head, kept in zip(*given, strict=True)]
    torch.testing.assert_close(slots.values, torch.cat(expected), atol=1e-3, rtol=1e-3)
    assert torch.equal(slots.keys, given.keys[given.kept])


@configs
def test_unseen_queries_get_closer_outputs(target, config):
    given, unseen = (
        Layer(*(each.to(*target) for each in drawn[:3]), drawn.kept.to(target.device)) for drawn in (layer(0), layer(1))
    )
    slots = fit(*given, SCALE, config)
    assert unseen.error(slots) < unseen.error(given.unfitted(config)) / 3
    assert all(each.dtype == target.dtype and each.device.type == target.device for each in slots.read())


@pytest.mark.parametrize("bits", BITS)
def test_rounded_keys_keep_the_logits_of_unseen_queries(bits):
    given, unseen, config = layer(0), layer(1), QuantConfig(bits, 4, 16, 1)

    def error(slots):
        heads = (slots.read()[0] - given.keys[given.kept]).split(given.counts())
        return torch.stack(
            [(queries @ keys.T).square().mean() for queries, keys in zip(unseen.queries, heads, strict=True)]
        )

    assert (error(fit(*given, SCALE, config)) < error(given.unfitted(config)) / 2).all()


def test_values_make_up_for_the_rounding_of_keys():
    given, config = layer(counts=(SLOTS,) * HEADS), QuantConfig(2, 8, 16, 1)
    slots = fit(*given, SCALE, config)
    assert given.error(slots) < given.error(Plain(slots.read()[0], given.values[given.kept])) / 2


def test_the_layout_is_that_of_plain_quantisation():
    given, config = layer(), QuantConfig(4, 3, 16, 1)
    slots, plain = fit(*given, SCALE, config), given.unfitted(config)
    assert slots.nbytes == plain.nbytes and (slots.key_bits, slots.value_bits) == (4, 3)
    assert slots.keys.is_contiguous() and slots.values.is_contiguous()
    for name in ("key_zero", "key_scale", "group_sizes"):
        assert torch.equal(getattr(slots, name), getattr(plain, name))
    firsts = [0, 40, 65]
    assert torch.equal(slots.read()[0][firsts], given.keys[given.kept][firsts].half().float())


def test_keeping_everything_changes_nothing():
    given = layer(counts=(SLOTS,) * HEADS)
    given = Layer(*(each.bfloat16() for each in given[:3]), given.kept)
    assert_same(fit(*given, SCALE), given.unfitted())


@configs
def test_hidden_slots_have_no_effect(config):
    queries, keys, values, kept = layer()
    padded = (torch.nn.functional.pad(each, (0, 0, 7, 0), value=torch.nan) for each in (keys, values))
    visible = (torch.arange(SLOTS + 7) >= 7).expand(HEADS, -1)
    slots = fit(queries, *padded, torch.nn.functional.pad(kept, (7, 0)), SCALE, config, visible)
    assert_same(slots, fit(queries, keys, values, kept, SCALE, config))


def test_frozen_slots_take_attention_but_are_not_returned():
    given, frozen = layer(), 50
    slots, new = fit(*given, SCALE, frozen=frozen), torch.arange(SLOTS) >= frozen
    expected = [ridge_solution(*head, kept | new, kept, frozen) for *head, kept in zip(*given, strict=True)]
    torch.testing.assert_close(slots.values, torch.cat(expected), atol=1e-3, rtol=1e-3)
    assert torch.equal(slots.keys, given.keys[given.kept & new])


@configs
@pytest.mark.parametrize("counts", [(1, 0, 30), (1, 0, 1), (0, 0, 0)])
def test_heads_that_keep_one_slot_or_none(config, counts):
    given = layer(counts=counts)
    keys, values = fit(*given, SCALE, config).read()
    assert keys.shape == values.shape == (sum(counts), WIDTH)
    if counts[0]:
        mean_output = (weights(given.queries[0], given.keys[0]) @ given.values[0].double()).mean(0)
        torch.testing.assert_close(values[0], mean_output.float(), atol=0.05 if config else 1e-3, rtol=0)


def test_blocks_come_close_to_one_solve(monkeypatch):
    given = layer()
    whole = given.error(fit(*given, SCALE))
    monkeypatch.setattr(matching, "BLOCK", 16)
    monkeypatch.setattr(matching, "MAX_QUERIES", 100)
    in_blocks, unfitted = given.error(fit(*given, SCALE)), given.error(given.unfitted())
    assert whole < in_blocks < whole + (unfitted - whole) / 5


@configs
def test_without_queries_slots_are_stored_as_they_are(config):
    given = layer()
    assert_same(fit(given.queries[:, :0], *given[1:], SCALE, config), given.unfitted(config))


def test_zero_queries_round_keys_to_the_nearest_code():
    given = layer()._replace(queries=torch.zeros(HEADS, 50, WIDTH))
    slots = fit(*given, SCALE, FOUR_BITS)
    assert torch.equal(slots.keys, given.unfitted(FOUR_BITS).keys)
    assert given.error(slots) < given.error(given.unfitted(FOUR_BITS)) / 10


@configs
def test_a_singular_system_is_still_solved(config):
    given = layer()
    given = given._replace(
        queries=given.queries[:, :1].expand(-1, 2000, -1), keys=given.keys[:, :1].expand_as(given.keys)
    )
    assert given.error(fit(*given, SCALE, config)) < given.error(given.unfitted(config)) / 10


@configs
def test_float16_does_not_overflow(config):
    queries, keys, values, kept = layer()
    for size in (1, 300):
        large = (queries * size).half(), (keys * size).half(), (values.sign() * 65000).half()
        assert all(each.isfinite().all() for each in fit(*large, kept, SCALE, config).read())


@configs
def test_queries_that_are_not_finite_leave_their_head_unfitted(config):
    given = layer()
    healthy = fit(*given, SCALE, config).read()
    given.queries[0, 3] = torch.inf
    for got, unfitted, fitted in zip(
        fit(*given, SCALE, config).read(), given.unfitted(config).read(), healthy, strict=True
    ):
        assert torch.equal(got[:40], unfitted[:40]) and torch.equal(got[40:], fitted[40:])


@configs
def test_the_inputs_and_the_callers_modes_do_not_matter(config):
    given = layer()
    expected = fit(*given, SCALE, config)
    with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
        slots = fit(*(each.requires_grad_() for each in given[:3]), given.kept, SCALE, config)
    assert_same(slots, expected)
    assert not slots.values.requires_grad
    assert all(torch.equal(one, other) for one, other in zip(given, layer(), strict=True))


@pytest.mark.parametrize(("tokens", "count"), [(128, 384), (256, 256), (2048, 128), (32768, 32), (2**22, 1)])
def test_the_sample_is_bounded_and_even(tokens, count):
    head_and_token = torch.cartesian_prod(torch.arange(6), torch.arange(128)).view(6, 128, 2)
    sample = sample_queries(head_and_token, 2, tokens)
    assert sample.shape == (2, count, 2) and len(sample.flatten(0, 1).unique(dim=0)) == 2 * count
    assert torch.equal(sample[..., 0] // 3, torch.arange(2)[:, None].expand(2, count))
    for shares in (sample[0, :, 0].bincount(minlength=3), (sample[0, :, 1] // 32).bincount(minlength=4)):
        assert shares.max() - shares.min() <= 1
    assert sample.untyped_storage().nbytes() == sample.numel() * sample.element_size()


def test_other_heads_decide_what_a_copying_head_keeps():
    copying, selective, silent = torch.ones(1, 4), torch.tensor([[0, 0, 1e-3, 0]]), torch.zeros(1, 4)
    first, second = consensus.weighted([copying, torch.cat([selective, silent])])
    torch.testing.assert_close(first, (torch.tensor([[1, 1, 5, 1]]) / 3) ** consensus.POWER)
    assert second.nonzero().tolist() == [[0, 2]]
