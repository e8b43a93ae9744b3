"""Fixed code runs on the installed release, and `install()` restores what the rules say that it does."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import kvcompat
from kvcompat.downstream.source.caches import PROVIDED
from kvcompat.downstream.source.fixer import fix_source
from kvcompat.downstream.source.releases import minor
from kvcompat.downstream.source.removed_names import removals
from kvcompat.downstream.source.restored import is_importable, is_restored
from kvcompat.downstream.source.rules.model_method import METHODS
from kvcompat.downstream.source.selection import Selection

pytest.importorskip("libcst")

INSTALLED = minor(transformers.__version__)
pytestmark = pytest.mark.skipif(INSTALLED < (4, 48), reason="most of kvcompat's classes need 4.48")

OLD_SCRIPT = """
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import CrossEntropyLoss, List
from transformers.utils.import_utils import _is_package_available

assert not _is_package_available("no_such_package") and _is_package_available("torch")
torch.manual_seed(0)
sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=2, vocab_size=32)
model = LlamaForCausalLM(LlamaConfig(initializer_range=0.3, **sizes)).eval()
ids = torch.tensor([[1, 2, 3, 4, 5]])
{prefill}
for layer in range(len(cache.key_cache)):
    cache.key_cache[layer] = cache.key_cache[layer][:, :, :3]
    cache.value_cache[layer] = cache.value_cache[layer][:, :, :3]
assert cache.get_usable_length(2) == cache.to_legacy_cache()[1][0].shape[2] == 3
torch.testing.assert_close(model(ids[:, 3:], past_key_values=cache).logits, model(ids).logits[:, 3:])
"""


def fixed(prefill):
    result = fix_source(OLD_SCRIPT.format(prefill=prefill).encode(), Selection())
    assert result.left == []
    return result.change[1]


def test_a_script_with_its_own_cache_runs_without_install():
    script = fixed("cache = DynamicCache()\nmodel(ids.where(ids < 4, 9), past_key_values=cache)")
    assert b"install" not in script
    exec(script, {"__name__": "script"})


@pytest.mark.slow
def test_a_script_with_the_models_cache_runs_with_install():
    script = fixed("cache = model(ids.where(ids < 4, 9), use_cache=True).past_key_values")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


def test_kvcompat_has_the_classes_that_fix_imports():
    assert [name for name in PROVIDED if not issubclass(getattr(kvcompat, name), transformers.Cache)] == []


def test_install_restores_the_names_that_the_rules_count_on():
    gone = [key for key, removal in removals().items() if INSTALLED in removal.releases]
    promised = [key for key in gone if is_restored(".".join(key)) or is_importable(".".join(key))]
    methods = [name for name in METHODS if is_restored(f"transformers.PreTrainedModel.{name}")]
    assert promised and methods
    with kvcompat.install():
        script = {"import_module": importlib.import_module, "promised": promised, "__name__": "script"}
        missing = eval("[key for key in promised if not hasattr(import_module(key[0]), key[1])]", script)
        classes = (transformers.LlamaForCausalLM, transformers.LlamaModel)
        missing += [name for name in methods if not any(hasattr(cls, name) for cls in classes)]
    assert missing == []


@pytest.mark.skipif(INSTALLED < (5, 27), reason="the rules describe what the newest release gets back")
def test_no_name_that_install_restores_is_reported():
    def imports(module, name):
        try:
            exec(f"import {module}" if name == "." else f"from {module} import {name}", {"__name__": "script"})
        except ImportError:
            return False
        return True

    gone = {
        ".".join(key).removesuffix(".."): key for key, removal in removals().items() if INSTALLED in removal.releases
    }
    reported = [key for name, key in gone.items() if key[1] != "*" and not (is_restored(name) or is_importable(name))]
    with kvcompat.install():
        assert reported and [key for key in reported if imports(*key)] == []
