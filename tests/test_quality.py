"""`kvcompat bench --quality` on tiny models, and its statistics."""

import json

import pytest
import torch
from harness import decoder, full, tokens, uncached
from stand_ins import stand_ins

from kvcompat.adapters import loading
from kvcompat.bench import intervals, needles, quality
from kvcompat.cli import main

pytestmark = full


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stand_ins(root := tmp_path_factory.mktemp("models"))
    return str(next(root.glob("*/*")))


def rows_of(capsys, folder, *arguments):
    assert main(["bench", folder, "--quality", "--context", "400", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)["rows"]


def test_every_setting_and_the_chart(folder, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    rows = rows_of(capsys, folder, "--questions", "1", "--chart", str(chart := tmp_path / "chart.svg"))
    sizes = {(row["method"], row["keep"], row["ratio"]): row["bytes per token"] for row in rows}
    assert sizes["matching", None, 20] < sizes["kvzip", "1/4", None] < sizes["none", None, None] / 3
    assert "codes recalled" in chart.read_text(encoding="utf-8")


def test_a_few_settings(folder, capsys):
    rows = rows_of(capsys, folder, "--questions", "4", "--only", "matching", "--ratio", "2,20")
    assert [(row["method"], row["ratio"]) for row in rows] == [("none", None), ("matching", 2), ("matching", 20)]
    assert rows[2]["times smaller than bfloat16"] == pytest.approx(20, rel=0.05)
    assert all(row["KL, 95% CI"][0] <= row["KL"] <= row["KL, 95% CI"][1] for row in rows[1:])


def test_a_ratio_for_a_cache_that_has_none(folder, capsys):
    assert main(["bench", folder, "--quality", "--only", "kivi", "--ratio", "20"]) == 2
    assert "--ratio" in capsys.readouterr().err.splitlines()[-1]


def test_recall_and_divergence_are_those_of_the_uncached_logits():
    model, context, following = decoder(num_hidden_layers=1), tokens(40), tokens(6, seed=2)
    ids = torch.cat([context, following], 1)
    right = uncached(model, ids)[0, 40:].log_softmax(1)
    mask = torch.zeros(1, 1, 46, 46).add(-1e9).triu(1)
    mask[..., 40:, 4:34] = -1e9  # streaming keeps the first 4 and the last 6
    lossy = uncached(model, ids, attention_mask=mask)[0, 40:].log_softmax(1)
    questions = [needles.Question(following[0].tolist(), [int(each)]) for each in right[-1].topk(2).indices]
    trial = quality.Trial(model, None, needles.Document(context[0].tolist(), questions, following[0].tolist()))
    assert trial.outcome(quality.UNCOMPRESSED).recalled == [True, False]
    divergence = float((right.exp() * (right - lossy)).sum(1).mean())
    assert trial.outcome(quality.Setting("streaming", 0.25)).divergence == pytest.approx(divergence, rel=1e-3)


def test_the_prose_that_follows_goes_on_from_the_context(folder):
    tokenizer, prose = loading.tokenizer_of(folder), [f"Sentence {number} ends." for number in range(200)]
    first, second = needles.documents(tokenizer, prose, 100, 2, 0)
    assert len(first.following) == needles.FOLLOWING_TOKENS
    before, following, after = map(tokenizer.decode, (first.context, first.following, second.context))
    whole = next(each for each in prose if each in following)
    assert whole not in before and whole in after


def test_wilsons_interval():
    assert intervals.proportion(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert intervals.proportion(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_bootstrap_is_paired_and_near_the_normal_interval():
    assert intervals.quotient([1, 2, 3, 4], [2, 4, 6, 8]) == (0.5, (0.5, 0.5))
    assert intervals.quotient([0, 1] * 50, [1] * 100).interval == pytest.approx((0.402, 0.598), abs=0.015)
    assert intervals.quotient([1, 2], [2, 2]) == (0.75, None) and intervals.quotient([0], [0]) is None
