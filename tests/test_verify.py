"""The verifier passes right caches, fails broken ones, and its command reports errors without a traceback."""

import json
from dataclasses import replace
from functools import wraps

import pytest
import torch
from harness import attached, decoder, full, since

import kvcompat
from kvcompat import CompressedCache, DynamicCache, QuantizedCache, RollingCache, SinkCache
from kvcompat.adapters import upstream
from kvcompat.attaching import resume
from kvcompat.caches import rotary, stacking
from kvcompat.cli import main
from kvcompat.compression import matching
from kvcompat.storage import codec, rolling
from kvcompat.storage.layer import LayerStore


def failures(report):
    return {check.name: check.detail for check in report.failures}


class StaleAfterReset(DynamicCache):
    def reset(self):
        pass


class CropsOneTooFew(DynamicCache):
    def crop(self, amount):
        super().crop(amount + 1 if amount < -1 else amount)


class OffByOne(DynamicCache):
    def update(self, keys, values, layer_idx, cache_kwargs=None):
        keys, values = super().update(keys, values, layer_idx, cache_kwargs)
        return keys, values.roll(1, 2) if len(cache_kwargs["cache_position"]) == 1 else values


class Ignored(DynamicCache):
    def update(self, keys, values, layer_idx, cache_kwargs=None):
        return keys, values


class KeepsBeamsInPlace(DynamicCache):
    def reorder_cache(self, beam_idx):
        pass


@pytest.mark.parametrize(
    "kind, check, first_bad_step",
    [
        (StaleAfterReset, "reset", 2),
        (CropsOneTooFew, "rollback", 4),
        (OffByOne, "decoding", 1),
        (Ignored, "prefill", 0),
    ],
)
def test_a_broken_cache_fails_at_its_first_bad_step(kind, check, first_bad_step, target):
    report = kvcompat.verify(target.put(decoder(initializer_range=0.15)), kind)
    assert not report
    assert (report.failures[0].name, report.failures[0].first_bad_step) == (check, first_bad_step)


@since("4.44")
def test_beams_that_are_not_reordered():
    assert [check.name for check in kvcompat.verify(decoder(), KeepsBeamsInPlace).failures] == ["beams"]


def test_a_model_that_feeds_every_token_again():
    model = decoder()
    model.prepare_inputs_for_generation = lambda input_ids, attention_mask=None, **kwargs: {"input_ids": input_ids}
    assert "it is not used" in failures(kvcompat.verify(model, DynamicCache))["generate"]


def test_a_model_that_empties_the_cache_at_every_step():
    model = decoder()
    prepare = model.prepare_inputs_for_generation

    @wraps(prepare)
    def start_again(input_ids, **options):
        caches = {name: each for name, each in prepare(input_ids, **options).items() if type(each) is DynamicCache}
        for cache in caches.values():
            cache.reset()
        return {"input_ids": input_ids, "use_cache": True, **caches}

    model.prepare_inputs_for_generation = start_again
    assert "the step fed 13 tokens" in failures(kvcompat.verify(model, DynamicCache))["generate"]


@full
@pytest.mark.parametrize("bits", [8, 2])
@pytest.mark.parametrize("family", ["Llama", "Bloom"])
@pytest.mark.parametrize("field", [None, "key", "value"])
def test_a_quantised_cache_that_decodes_to_zeros(field, family, bits, monkeypatch):
    """At its default sizes, and also in a model without the attention interface."""
    model, pack = decoder(family), codec.Packed.of

    def zeroed(*arguments):
        packed = pack(*arguments)
        return replace(packed, **{name: getattr(packed, name) * 0 for name in (f"{field}_zero", f"{field}_scale")})

    if field:
        monkeypatch.setattr(codec.Packed, "of", zeroed)
    found = failures(kvcompat.verify(model, lambda: QuantizedCache(bits)))
    assert f"the {field}s that layer 0 holds are off by" in found["decoding"] if field else found == {}


@full
def test_a_quantised_cache_that_returns_other_values_than_it_holds():
    class Halving(QuantizedCache):
        def update(self, *arguments, **options):
            keys, values = super().update(*arguments, **options)
            return keys, values / (2 if keys.shape[2] > 160 and arguments[0].shape[2] == 1 else 1)

    assert "logits differ" in failures(kvcompat.verify(decoder(), lambda: Halving(2)))["decoding"]


@full
@pytest.mark.parametrize("step, is_right", [(0.25, True), (100.0, False)])
def test_a_quantised_cache_of_another_library(step, is_right):
    class Rounding(upstream.DynamicCache):
        nbits = 4

        def update(self, keys, values, *arguments, **options):
            rounded = ((each / step).round() * step for each in (keys, values))
            return super().update(*rounded, *arguments, **options)

    found = failures(kvcompat.verify(decoder(), Rounding))
    assert found.keys() <= {"reset"} if is_right else "are off by" in found["prefill"]


@full
@pytest.mark.parametrize("layers", [1, 3])
def test_a_sink_cache_that_does_not_rotate(layers, monkeypatch):
    model = attached(num_hidden_layers=layers)
    assert kvcompat.verify(model, lambda: SinkCache(64, 4))
    monkeypatch.setattr(rotary.Rotation, "apply", lambda self, tensor, *arguments: tensor)
    assert {"prefill", "decoding", "generate"} <= failures(kvcompat.verify(model, lambda: SinkCache(64, 4))).keys()


@full
def test_a_sink_cache_that_leaves_its_sinks_where_they_were(monkeypatch):
    """That is a `RollingCache`, which differs from it in nothing else."""
    monkeypatch.setattr(SinkCache, "policy_class", RollingCache.policy_class)
    assert "logits differ" in failures(kvcompat.verify(attached(), lambda: SinkCache(64, 4)))["decoding"]


@full
@pytest.mark.parametrize("build", [decoder, attached])
def test_a_ring_that_overwrites_its_sinks(build, monkeypatch):
    def overwriting(ring, keys, *arguments, write=rolling.RollingTail.write):
        write(ring, keys, *arguments)
        if ring.seen > ring.size:
            ring.memory[0][:, :, 0] = keys[:, :, -1]

    model = build()
    assert kvcompat.verify(model, lambda: RollingCache(48, 2))
    monkeypatch.setattr(rolling.RollingTail, "write", overwriting)
    assert "logits differ" in failures(kvcompat.verify(model, lambda: RollingCache(48, 2)))["decoding"]


@full
@pytest.mark.parametrize("amount", [{"keep": 0.5}, {"budget": 100}], ids=str)
def test_a_scorer_that_returns_nan(amount):
    model = decoder()
    report = kvcompat.verify(model, lambda: CompressedCache(model, lambda seen: seen.positions * torch.nan, **amount))
    assert "NaN" in failures(report)["prefill"]


@full
@pytest.mark.parametrize(
    "name, spoil",
    [("values", torch.zeros_like), ("values", torch.randn_like), ("values", lambda x: 100 * x), ("keys", torch.neg)],
    ids=["zeros", "noise", "huge", "keys"],
)
def test_a_refit_that_spoils_what_is_kept(name, spoil, monkeypatch):
    model = decoder()

    def spoilt(*arguments, fit=matching.fit, **options):
        slots = fit(*arguments, **options)
        return replace(slots, **{name: spoil(getattr(slots, name))})

    monkeypatch.setattr(matching, "fit", spoilt)
    report = kvcompat.verify(model, lambda: CompressedCache(model, "matching", keep=0.5))
    assert f"the {name} that layer" in failures(report)["decoding"]


@full
def test_it_follows_evictions_between_the_chunks_of_a_prompt():
    model = decoder()
    report = kvcompat.verify(model, lambda: CompressedCache(model, "keydiff", budget=40))
    assert report and {check.name for check in report.checks if check.status == "skip"} <= {"rollback"}, str(report)


@full
def test_reuse_that_keeps_a_token_of_the_last_question(monkeypatch):
    plan = resume.plan_reuse

    def one_more(record, rows, prompt, *arguments):
        found = plan(record, rows, prompt, *arguments)
        return found._replace(length=found.length + (0 < found.length < min(record.length, prompt.limit)))

    monkeypatch.setattr(resume, "plan_reuse", one_more)
    assert "logits differ" in failures(kvcompat.verify(attached(), DynamicCache))["reuse"]


@full
def test_padded_rows_that_read_a_shared_context_in_the_wrong_columns(monkeypatch):
    append = LayerStore.append
    monkeypatch.setattr(LayerStore, "append", lambda store, *pair: append(store, *pair)._replace(shift=None))
    assert list(failures(kvcompat.verify(attached(), DynamicCache))) == ["shared"]


@full
def test_rows_that_are_computed_apart_and_joined_in_the_wrong_order(monkeypatch):
    fill = stacking.fill_layer
    monkeypatch.setattr(stacking, "fill_layer", lambda whole, parts, length: fill(whole, parts[::-1], length))
    assert list(failures(kvcompat.verify(attached(), DynamicCache))) == ["batch"]


@full
def test_it_says_when_the_texts_cannot_reach_the_window():
    model = attached()
    for options, size, cause in (({"max_tokens": 40}, 64, "max_tokens"), ({}, 4096, "the model's positions")):
        report = kvcompat.verify(model, lambda size=size: SinkCache(size), **options)
        assert report and f"up to {size} tokens, and {cause} keeps" in report.checks[-1].detail


@full
def test_an_evicting_cache_that_misreports_what_it_kept():
    class Misreporting(kvcompat.CompressedCache):
        def kept_positions(self, layer):
            return super().kept_positions(1 - layer)

    model = decoder()
    assert "decoding" in [
        check.name for check in kvcompat.verify(model, lambda: Misreporting(model, keep=0.5)).failures
    ]


@since("4.52")
def test_it_reports_the_last_absolute_position():
    report = kvcompat.verify(decoder("GPT2", max_position_embeddings=16).train(), DynamicCache)
    checks = {check.name: check for check in report.checks}
    assert report and "16 absolute positions" in checks["positions"].detail
    assert "stopped at step 5" in checks["decoding"].detail


@full
@pytest.mark.parametrize(
    "name",
    [
        "StaticCache",
        "RollingCache",
        "SinkCache",
        "QuantizedCache",
        "CompressedCache",
        "kvcompat.DynamicCacheWithRepeat",
    ],
)
def test_command_with_each_cache(name, capsys):
    assert main(["verify", "--cache", name, "--attach", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cache"] == name.rpartition(".")[2]


@full
@pytest.mark.parametrize("name", ["transformers.DynamicCache", "transformers:StaticCache"])
def test_command_with_transformers_own(name, capsys):
    main(["verify", "--cache", name, "--json"])
    results = {check["name"]: check["status"] for check in json.loads(capsys.readouterr().out)["checks"]}
    assert [results[each] for each in ("prefill", "decoding", "generate", "beams")] == ["pass"] * 4


def test_command_with_a_folder_and_a_broken_cache(tmp_path, capsys):
    decoder().save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--cache", "test_verify:StaleAfterReset", "--dtype", "bfloat16"]) == 1
    assert "FAILED: reset" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["verify", "--cache", "Magic"], "unknown cache 'Magic'"),
        (["verify", "--cache", "no_such_module:Cache"], "cannot import"),
        (["verify", "./no/such/folder"], "no such folder"),
        (["verify", "not a model name"], "cannot load model"),
        (["verify", "--max-tokens", "3"], "max_tokens must be"),
        (["verify", "--device", "abacus"], "cannot use device"),
        (["bench", "--only", "everything"], "--only does not know"),
        (["bench", "--quality", "--text", "./no/such/file"], "cannot read"),
    ],
)
def test_bad_input_gets_one_clear_line(arguments, cause, capsys):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


def test_it_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    assert kvcompat.verify()
    assert torch.equal(torch.get_rng_state(), state)
