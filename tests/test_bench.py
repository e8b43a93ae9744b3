"""`kvcompat bench` on tiny models: what it reports, never how fast."""

import json

import pytest
from harness import full, whisper
from stand_ins import stand_ins

from kvcompat.bench.workloads import WORKLOADS
from kvcompat.cli import main
from kvcompat.storage.growing import GrowingTail

pytestmark = full


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    stand_ins(folder)
    return str(next(folder.glob("*/*")))


def bench(capsys, *arguments, status=0):
    assert main(["bench", *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


SMALL = ["--scale", "0.03", "--repeats", "1", "--tokens", "2", "--dtype", "float32"]


def test_speed(model, capsys):
    result = bench(capsys, model, *SMALL)
    rows = dict(zip((each.name for each in WORKLOADS), result["rows"], strict=True))
    assert {row["logits"] for row in rows.values()} == {"agree", "lossy"}
    assert rows["questions"]["cache MB"] < rows["questions"]["stock cache MB"]
    assert result["summary"]["geometric mean"] > 0 and result["setup"]["transformers"]


def test_a_wrong_cache_fails_the_run(model, capsys, monkeypatch):
    right = GrowingTail.append
    monkeypatch.setattr(GrowingTail, "append", lambda self, keys, values: right(self, keys, -values))
    assert bench(capsys, model, *SMALL, "--only", "short", status=1)["rows"][0]["logits"] == "DIFFER"


def test_stream(model, capsys):
    rows = bench(capsys, model, "--stream", "--scale", "0.02")["rows"]
    assert rows[-1]["tokens"] == 400 and len({row["cache MB"] for row in rows}) == 1


def test_operations(model, capsys):
    rows = bench(capsys, model, "--operations", *SMALL)["rows"]
    assert {(row["operation"], row["tokens"]) for row in rows} >= {("load, or compute", 120), ("deepcopy", 4)}


def test_whisper(capsys, tmp_path):
    whisper().save_pretrained(tmp_path)
    rows = bench(capsys, str(tmp_path), "--whisper", "--only", "eager", "--scale", "0.05")["rows"]
    assert [row["logits"] for row in rows] == ["agree"] * 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--only", "nothing"], "--only"), (["--whisper"], "Whisper"), (["--text", "missing.txt"], "missing.txt")],
)
def test_bad_input_gets_one_clear_line(model, capsys, arguments, cause):
    assert main(["bench", model, *arguments]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
