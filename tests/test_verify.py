"""The verifier passes right caches, fails broken ones, and its command reports errors without a traceback."""

import json

import pytest
import torch
from harness import decoder, full, since

import kvcompat
from kvcompat import DynamicCache
from kvcompat.cli import main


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
    assert "the step fed 13 tokens" in str(kvcompat.verify(model, DynamicCache))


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
