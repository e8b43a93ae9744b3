"""`kvcompat bench` on tiny models: what it reports, never how fast."""

import json

import pytest
import torch
from harness import full, generate, same, since, tokens, whisper
from stand_ins import stand_ins

import kvcompat
from kvcompat.adapters import benchmarks
from kvcompat.bench.machine import PeakMemory
from kvcompat.bench.workloads import GPU_WORKLOADS, WORKLOADS
from kvcompat.cli import main
from kvcompat.kernels import dispatch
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
    assert [name for name, row in rows.items() if "attention ms" not in row] == ["beams-whole"]
    sizes = {(row["workload"], row["contender"]): row["cache MB"] for row in result["contenders"]}
    assert sizes["16 questions on 4,000", "kvcompat"] < sizes["16 questions on 4,000", "DynamicCache"]
    assert sizes["8,000, keep 1/8, even", "kvcompat"] < sizes["1 row, 8,000", "kvcompat"] / 3
    assert result["summary"]["speed-up, geometric mean of 11 attached rows"] > 0 and result["setup"]["transformers"]


def test_random_weights_and_the_rows_for_a_gpu(capsys):
    result = bench(capsys, "--shape", "tiny", *SMALL, "--scale", "0.004", "--repeats", "2")
    assert [row["logits"] for row in result["rows"]] == ["agree"] * len(GPU_WORKLOADS)
    assert {row["contender"] for row in result["contenders"]} == {"DynamicCache", "StaticCache", "kvcompat"}
    assert all(row["repeated call s"] is not None for row in result["contenders"])


@since("5.17")
@pytest.mark.slow
def test_all_contenders(capsys, monkeypatch):
    pytest.importorskip("psutil")
    graphs, compile_ = [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=backend))
    rows = bench(capsys, "--shape", "tiny", *SMALL, "--repeats", "2", "--only", "short", "--all-contenders")[
        "contenders"
    ]
    assert [row["contender"] for row in rows if row.get("ms/token")][2:4] == ["compiled StaticCache", "generate_batch"]
    assert 0 < len(graphs) <= 2  # the second may be that of attention alone


@pytest.mark.parametrize(("shape", "weights"), [("8b", 8_030_261_248), ("1b", 1_235_814_400)])
def test_the_shapes_are_those_of_llama(shape, weights):
    model = benchmarks.random_llama(benchmarks.SHAPES[shape], torch.bfloat16, torch.device("meta"))
    assert sum(each.numel() for each in model.parameters()) == weights


def test_attention_alone_attends_through_the_backend(monkeypatch, replayed):
    model, slots = benchmarks.attention_alone(3, 4, torch.zeros(1, 2, 1, 8)), []
    attend = dispatch.attend
    monkeypatch.setattr(dispatch, "attend", lambda *call: slots.append(call[1].keys.shape[2]) or attend(*call))
    right = generate(model, tokens(5) % 29 + 3, new=4, eos_token_id=99)
    same(generate(kvcompat.attach(model, fast=True), tokens(5) % 29 + 3, new=4, eos_token_id=99), right)
    assert slots[-3:] == [8] * 3 and replayed.replays == 2


def test_peak_memory_counts_what_was_freed_again():
    memory = PeakMemory(torch.device("cpu"))
    if memory.peak() is None:
        pytest.skip("this system does not say")
    torch.ones(25_000_000)
    assert 90e6 < memory.peak() < 130e6
    memory.forget_peak()
    assert memory.peak() < 30e6


def test_a_wrong_cache_fails_the_run(model, capsys, monkeypatch):
    right = GrowingTail.append
    monkeypatch.setattr(GrowingTail, "append", lambda self, keys, values: right(self, keys, -values))
    assert bench(capsys, model, *SMALL, "--only", "short", status=1)["rows"][0]["logits"] == "DIFFER"


def test_chat(model, capsys):
    result = bench(capsys, model, "--chat", "--only", "crowd", "--scale", "0.01")
    assert len(result["rows"]) == 1 and result["rows"][0]
    assert main(["bench", model, "--chat", "--chart", "chat.png"]) == 2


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
    [
        (["--only", "nothing"], "--only"),
        (["--whisper"], "Whisper"),
        (["--shape", "tiny"], "--shape"),
        (["--text", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_input_gets_one_clear_line(model, capsys, arguments, cause):
    assert main(["bench", model, *arguments]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
