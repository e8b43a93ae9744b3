"""The releases that the rules name are checked against the installed transformers."""

import importlib

import pytest
import torch
import transformers

import kvcompat
from kvcompat.downstream.source.releases import minor
from kvcompat.downstream.source.removed_names import MODULE_ITSELF, removals
from kvcompat.downstream.source.rules.model_method import METHODS
from kvcompat.downstream.source.scanner import scan_source
from kvcompat.downstream.source.selection import Selection

INSTALLED = minor(transformers.__version__)
HEADER = "import transformers\n"
STATIC = "from transformers import StaticCache\n"
GENERATE = """
import torch
from transformers import GenerationMixin, LlamaForCausalLM, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
class M({bases}):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        return CausalLMOutputWithPast(logits=torch.ones(1, 1, 8))
    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, cache_position=None, **kwargs):
        assert {expectation}
        return dict(input_ids=input_ids)
model = M(config)
model.scale = torch.nn.Parameter(torch.ones(1))
model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=1, use_cache=True)
"""
LLAMA = "import torch, transformers.models.llama.modeling_llama as m\n"
BUILT_IN = "LlamaForCausalLM"
NO_CACHE = "past_key_values is None and kwargs.get('cache') is None"

# The first release on which the code works, and the code. It fails wherever it breaks, silently or not.
PROGRAMS = [
    ("4.36", "assert cache.key_cache[0].shape[2] == 3"),
    ("4.36", "cache.value_cache.append(None)"),
    ("4.36", "assert cache.seen_tokens == 3"),
    ("4.39", "assert cache._seen_tokens == 3"),
    ("4.36", "assert cache.get_usable_length(1) == 3"),
    ("4.36", "assert cache.get_max_length() is None"),
    ("4.46", "cache.get_max_cache_shape()"),
    ("4.36", "cache.to_legacy_cache()"),
    ("4.36", "transformers.DynamicCache.from_legacy_cache(None)"),
    ("4.42", "cache.batch_split(1, 1)"),
    ("4.36", "past_key_values = cache\npast_key_values[0]"),
    ("4.36", "past_key_values = cache\nfor k, v in past_key_values: pass"),
    ("4.42", "cache.crop(2)\nassert cache.get_seq_length() == 2"),
    ("4.42", "cache.crop(max_length=-1)"),
    ("4.42", "cache.crop(0)\nassert cache.get_seq_length() == 0"),
    ("4.36", "transformers.Cache()"),
    ("4.36", "class Mine(transformers.Cache): pass\nMine()"),
    ("4.45", "transformers.DynamicCache(num_hidden_layers=1)"),
    ("4.38", STATIC + "c = StaticCache(config, 1, 8, 'cpu')\nassert c.max_cache_len == 8  # kvcompat: ignore"),
    ("4.45", STATIC + "StaticCache(config=config, batch_size=1, max_cache_len=8)"),
    ("4.36", "from transformers import SinkCache\nSinkCache(8, 2)"),
    ("4.36", "from transformers.utils.import_utils import _is_package_available as a\nassert not a('no_such_one')"),
    ("4.36", "from transformers.models.llama.modeling_llama import *\nrepeat_kv"),
    ("4.36", "from transformers.models.llama import modeling_llama\nconfig.rope_theta"),
    ("4.36", LLAMA + "m.LlamaRotaryEmbedding(4, base=100)"),
    ("4.36", LLAMA + "x = torch.ones(1, 4)\nm.apply_rotary_pos_emb(x, x, x, x, position_ids=[[0]])"),
    ("4.36", "assert config.rope_scaling is None"),
    ("4.36", GENERATE.format(bases="PreTrainedModel, GenerationMixin", expectation=NO_CACHE)),
    ("4.36", GENERATE.format(bases=BUILT_IN, expectation="'position_ids' not in kwargs")),
    ("4.40", GENERATE.format(bases=BUILT_IN, expectation="cache_position is not None")),
    ("4.42", GENERATE.format(bases=BUILT_IN, expectation="'cache' not in kwargs")),
    (
        "4.36",
        "from transformers import PreTrainedModel\n"
        "class M(PreTrainedModel):\n    def prepare_inputs_for_generation(self): pass\nM.generate",
    ),
]


RUNNABLE = [HEADER + code for first, code in PROGRAMS if minor(first) <= INSTALLED]


def fresh_names():
    cache = transformers.DynamicCache()
    cache.update(torch.ones(1, 1, 3, 2), torch.ones(1, 1, 3, 2), 0)
    config = transformers.LlamaConfig(
        hidden_size=8, num_attention_heads=2, num_hidden_layers=1, intermediate_size=8, vocab_size=8
    )
    return {"cache": cache, "config": config, "__name__": __name__}


@pytest.mark.parametrize("program", RUNNABLE)
def test_a_program_fails_exactly_where_scan_says(program):
    names = fresh_names()
    assert scan_source(program.encode(), Selection())
    if scan_source(program.encode(), Selection(target=INSTALLED)):
        with pytest.raises(
            (AssertionError, AttributeError, ImportError, NameError, RuntimeError, TypeError, ValueError)
        ):
            exec(program, names)
    else:
        exec(program, names)


@pytest.mark.skipif(INSTALLED < (4, 48), reason="most of kvcompat's classes need 4.48")
def test_install_mends_the_programs_that_scan_says_it_does():
    mended = [program for program in RUNNABLE if not scan_source(program.encode(), Selection(installed=True))]
    assert len(mended) > len(RUNNABLE) / 2
    with kvcompat.install():
        for program in mended:
            exec(compile(program, program, "exec"), fresh_names())


def exists(module, name):
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError:
        return False
    return not hasattr(found, "__all__") if name == "*" else name == MODULE_ITSELF or hasattr(found, name)


def test_removed_names_are_gone_and_their_homes_have_them():
    gone = {key: removal for key, removal in removals().items() if INSTALLED in removal.releases}
    stand_in = ("transformers.cache_utils", "MambaCache")  # 4.54 and 4.55 make one up on demand
    assert [key for key in gone if key != stand_in and exists(*key)] == []
    assert [key for key, removal in gone.items() if removal.home and not exists(removal.home, key[1])] == []


def test_removed_model_methods_are_gone():
    classes = (transformers.LlamaForCausalLM, transformers.LlamaModel)
    present = [name for name in METHODS if any(hasattr(cls, name) for cls in classes)]
    assert [name for name in present if INSTALLED in METHODS[name]] == []
