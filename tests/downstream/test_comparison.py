"""What `compare` takes for a difference, and which errors get the advice to name a release."""

import pytest
import torch
import transformers
from relics import shipped

from kvcompat.downstream.comparison.differences import Comparison
from kvcompat.downstream.comparison.summaries import BLOCKS, summaries
from kvcompat.downstream.comparison.trace import Event, encode
from kvcompat.downstream.releases.advice import advice

IDS, MASK = torch.tensor([[0, 5, 6]]), torch.tensor([[0, 1, 1]])
LOGITS = torch.randn(1, 3, 1000, generator=torch.Generator().manual_seed(0))


def call(logits=LOGITS, dtype="float32", **inputs):
    inputs = {"input_ids": IDS, "attention_mask": MASK, "position_ids": torch.tensor([[1, 0, 1]]), **inputs}
    return Event("Model.forward", "job.py", 7, dtype, 1.0, summaries(inputs), summaries({"logits": logits}))


def difference(folder, old, new):
    for name, events in (("old", old), ("new", new)):
        (folder / name).mkdir()
        (folder / name / "MainProcess").write_text("".join(map(encode, events)))
    return Comparison(folder / "old", folder / "new").difference


@pytest.mark.parametrize(
    "new",
    [
        call(LOGITS + 1e-5),
        call(LOGITS[:, -1:]),
        call(position_ids=torch.tensor([[0, 0, 1]])),
        call(attention_mask=None, position_ids=None, cache_position=IDS),
    ],
    ids=["rounding", "only the last logits", "the position of padding", "what the model can derive"],
)
def test_the_same(new, tmp_path):
    assert difference(tmp_path, [call()], [new]) is None


@pytest.mark.parametrize(
    "new, message",
    [
        ([call(LOGITS.index_add(2, torch.tensor([500]), torch.full((1, 3, 1), 0.1)))], "logits differs by"),
        ([call(LOGITS[:, :1])], "logits differs by"),
        ([call(LOGITS * torch.nan)], "differs by nan"),
        ([call(input_ids=IDS[:, 1:])], "input_ids had the shape [1, 3] and has [1, 2]"),
        ([call(input_ids=torch.tensor([[0, 5, 7]]))], "differs from [0, 2] on: [6], now [7]"),
        ([call(position_ids=torch.tensor([[1, 1, 2]]))], "position_ids differs"),
        ([call(input_ids=None)], "only the old run passes input_ids"),
        ([call(dtype="bfloat16")], "was float32 and is bfloat16"),
        ([], "only the old run makes this call"),
    ],
)
def test_different(new, message, tmp_path):
    found = difference(tmp_path, [call(), call()], [call(), *new])
    assert (found.number, found.line) == (2, 7) and message in found.message


def test_the_record_does_not_grow_with_the_vocabulary():
    assert summaries({"logits": torch.ones(2, 300, 5000)})["logits"].values.shape == (2, 300, 3 * BLOCKS)


@pytest.mark.parametrize(
    "code, advises",
    [
        ("from transformers import NoSuchName", True),
        ("import transformers.no_such_module", True),
        ("transformers.NoSuchName", True),
        ("model.no_such_method()", True),
        ("transformers.TextStreamer()", True),
        ("model.generate(ids, no_such_argument=1)", True),
        ("import no_such_module", False),
        ("transformers.AutoConfig.for_model('of_the_future')", False),
        ("ids.no_such_method()", False),
        ("(lambda: 0)(x=1)", False),
        ("model(ids + 1000)", False),
    ],
)
def test_advice_follows_only_errors_about_transformers(code, advises, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "requirements.txt").write_text("transformers==4.31.0")
    with pytest.raises(Exception) as caught:
        exec(code, {"transformers": transformers, "model": shipped(), "ids": IDS})
    assert advice(caught.value, ["my job.py"], None).endswith("kvcompat run --release pinned 'my job.py'\n") == advises
