"""`bench --chat`, on a tiny model. Nothing here judges a time."""

from argparse import Namespace

import pytest
from harness import full
from stand_ins import stand_ins

from kvcompat import CacheError
from kvcompat.bench import chat

pytestmark = full


def options(folder, **changes):
    model = str(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    return Namespace(**{"model": model, "dtype": None, "device": "cpu", "scale": 0.02, "text": None, **changes})


@pytest.mark.slow
def test_every_contender_gives_the_same_replies(tmp_path, monkeypatch):
    stand_ins(tmp_path)
    monkeypatch.setattr(chat, "USERS", 3)
    result = chat.chat(options(tmp_path, only=None))
    assert len(result["rows"]) >= 4 and {row["same replies"] for row in result["rows"]} == {"6 of 6"}
    assert [row["logits"] for row in result["rows"][:4]] == ["agree"] * 4
    summary = result["summary"]
    assert summary["PrefixStore, capped at a fifth, share of the caches' bytes"] <= 0.2
    assert summary["stored conversations"] == 200 and "first token after a restart ms" in summary


def test_an_unknown_contender(tmp_path):
    with pytest.raises(CacheError, match="vllm"):
        chat.chat(options(tmp_path, only=["vllm"]))
