"""Published packages give the results of their own release under `pin`, and kvpress under the shims too."""

import sys
from pathlib import Path

import pytest
from test_run_command import python, run

from kvcompat.downstream.releases import store
from kvcompat.downstream.releases.versions import parse_companion

pytestmark = [pytest.mark.download, pytest.mark.slow]
HERE = Path(__file__).parent
KVPRESS = [
    ("kvpress", "kvpress==0.2.10", "4.53.3"),
    ("kvpress", "kvpress==0.5.5", "5.2.0"),
]
OTHERS = [
    ("llmlingua", "llmlingua==0.2.2", "4.38.2"),
    pytest.param(
        "xtts", "TTS==0.22.0", "4.37.2", marks=pytest.mark.skipif(sys.version_info >= (3, 12), reason="no wheel")
    ),
]
BESIDE_QWEN3 = """
import runpy, sys, torch, transformers, kvcompat
def qwen3():
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=32)
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=96, **sizes))(torch.arange(9)[None]).logits
before = qwen3()
kvcompat.pin(sys.argv.pop(), sys.argv.pop(), "published.py")
runpy.run_path("published.py", run_name="__main__")
assert torch.equal(qwen3(), before)
"""


def folders(package):
    return [store.get(parse_companion(package)).folder]


@pytest.mark.parametrize("use, package, release", [*KVPRESS, *OTHERS])
def test_pinned(use, package, release):
    path = folders(package)
    alone = run(HERE, "--release", release, "published.py", use, path=path)
    beside = python(HERE, "-c", BESIDE_QWEN3, use, *path, release, path=path)
    assert (alone.returncode, beside.returncode) == (0, 0), alone.stderr + beside.stderr
    assert beside.stdout == alone.stdout != ""


@pytest.mark.parametrize("use, package, release", KVPRESS)
def test_with_the_shims(use, package, release):
    result = python(HERE, "-m", "kvcompat", "compare", "--release", release, "published.py", use, path=folders(package))
    assert result.stdout.startswith("same"), result.stdout + result.stderr
