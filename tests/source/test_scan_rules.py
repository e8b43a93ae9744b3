"""Each rule finds its case, and passes over the code that only looks like it."""

import textwrap

import pytest

from kvcompat.downstream.source.pins import pins_in_manifest
from kvcompat.downstream.source.rules import RULES
from kvcompat.downstream.source.scanner import scan_source
from kvcompat.downstream.source.selection import Selection

T = "import transformers\n"
DYNAMIC = "from transformers import DynamicCache\n"
STATIC = "from transformers import StaticCache\n"
AVAILABLE = "from transformers.utils.import_utils import _is_package_available as have\n"
LLAMA = "transformers.models.llama.modeling_llama"
MODEL = "from transformers import GenerationMixin, PreTrainedModel\n"
PREPARE = "    def prepare_inputs_for_generation(self, ids{}): return {}\n"
BUFFER = MODEL + "class M(PreTrainedModel): pass\nclass R:\n    def __init__(self): self.register_buffer('f', 1{})\n"
WHOLE = MODEL + "class M(PreTrainedModel):\n    def __init__(self): {}\n    def forward(self): pass\n"

# code, source, releases
CASES = [
    ("KV101", "from transformers import HybridCache", "from 5.0"),
    ("KV101", "from transformers.cache_utils import SinkCache as S", "from 4.53"),
    ("KV101", "from transformers.cache_utils import SlidingWindowCache", "from 5.0 until 5.5"),
    ("KV101", f"from {LLAMA} import LlamaFlashAttention2", "from 4.48"),
    ("KV101", f"import {LLAMA} as m\nm.LlamaSdpaAttention.forward = f", "from 4.48"),
    ("KV101", T + "transformers.OffloadedCache()", "from 5.0"),
    ("KV101", "import transformers.deepspeed", "from 4.46"),
    ("KV101", "from transformers import deepspeed", "from 4.46"),
    ("KV101", "try:\n    from transformers import HybridCache\nexcept ImportError:\n    raise Exception", "from 5.0"),
    ("KV101", "try:\n    pass\nexcept ImportError:\n    from transformers import HybridCache", "from 5.0"),
    ("KV101", "if torch_version > 2:\n    from transformers import HybridCache", "from 5.0"),
    ("KV101", "from transformers import HybridCache\nimport kvcompat\nkvcompat.install()", "from 5.0"),
    ("KV101", "import kvcompat\nkvcompat.install()\nfrom transformers import AdamW", "from 4.50"),
    ("KV102", f"from {LLAMA} import *\nrepeat_kv(1)", "from 4.48"),
    ("KV103", AVAILABLE + "if have('x'): pass", "from 5.3"),
    ("KV103", AVAILABLE + "HAS = have('x')", "from 5.3"),
    ("KV103", AVAILABLE + "y = not have('x', return_version=False)", "from 5.3"),
    ("KV201", "n = layer.get_usable_length(1)", "from 4.54"),
    ("KV201", "n = past_key_values.seen_tokens", "from 4.54"),
    ("KV201", "n = past_key_values.get_max_length()", "from 4.49"),
    ("KV201", "k = outputs.past_key_values.key_cache[0]", "from 4.56"),
    ("KV201", "def f(cache): cache.value_cache.append(1)", "from 4.54"),
    ("KV201", DYNAMIC + "c = DynamicCache()\nc.key_cache = []", "from 4.54"),
    ("KV201", DYNAMIC + "DynamicCache.from_legacy_cache(p)", "from 5.0"),
    ("KV201", T + "n = cache.max_cache_len", "from 5.20"),
    ("KV201", "from kvcompat import DynamicCache\nc = DynamicCache()\nc = f()\nc.key_cache", "from 4.56"),
    ("KV201", "try:\n    past_key_values.seen_tokens\nexcept Exception:\n    pass", "from 4.54"),
    ("KV202", "n = past_key_values[0][0].shape[2]", "from 5.0"),
    ("KV202", "x = [k for k, v in out.past_key_values]", "from 5.0"),
    ("KV202", "for i, (k, v) in enumerate(kwargs['past_key_values']): pass", "from 5.0"),
    ("KV203", "from transformers import Cache\nCache()", "from 4.54"),
    ("KV203", DYNAMIC + "DynamicCache(num_hidden_layers=2)", "from 4.50"),
    ("KV203", STATIC + "StaticCache(config, 1, 64)", "from 4.54"),
    ("KV203", STATIC + "StaticCache(config=c, batch_size=1, max_cache_len=8)", "from 4.51 until 4.54"),
    ("KV203", T + "transformers.QuantizedCache(settings)", "from 4.54"),
    ("KV204", "from transformers import Cache\nclass C(Cache): pass", "from 4.54"),
    ("KV204", DYNAMIC + "class C(DynamicCache):\n    def f(self): self.key_cache.append(1)", "from 4.54"),
    ("KV204", DYNAMIC + "class C(DynamicCache):\n    def update(self, k, v, i, cache_kwargs): pass", "from 5.4"),
    ("KV205", T + "cache.crop(12)", "from 5.20"),
    ("KV205", T + "cache.crop(prompt_len)", "from 5.20"),
    ("KV205", T + "cache.crop(max_length=-1)", "from 5.15"),
    ("KV205", T + "cache.crop(0)", "from 5.14"),
    ("KV206", "from kvcompat import SinkCache\nSinkCache(8, 2)", "from 4.36"),
    ("KV301", MODEL + "class B(PreTrainedModel): pass\nclass M(B):\n" + PREPARE.format("", 1), "from 4.52"),
    ("KV302", T + "class M:\n" + PREPARE.format(", past_key_values", 1), "from 5.24"),
    ("KV302", T + "class M:\n" + PREPARE.format(", past_key_values, **k", "k.get('position_ids')"), "from 5.2"),
    ("KV302", T + "class M:\n" + PREPARE.format(", past_key_values, cache_position", "cache_position"), "from 5.4"),
    (
        "KV302",
        MODEL + "class M(PreTrainedModel, GenerationMixin):\n" + PREPARE.format(", past_key_values", 1),
        "from 4.54 until 5.0 and from 5.1",
    ),
    ("KV303", T + "self.get_head_mask(None, 2)", "from 5.0"),
    ("KV303", T + "def get_head_mask(self): return super().get_head_mask()", "from 5.0"),
    ("KV304", BUFFER.format(", persistent=False"), "from 5.0"),
    ("KV305", MODEL + "class M(PreTrainedModel):\n    _tied_weights_keys = ['lm_head.weight']", "from 5.0"),
    ("KV305", WHOLE.format("pass"), "from 5.0"),
    ("KV306", T + "if self.config.rope_scaling is None: pass", "from 5.0"),
    ("KV306", f"from {LLAMA} import repeat_kv\nbase = config.rope_theta", "from 5.0"),
    ("KV307", T + "def f(self, hidden_states, past_key_value): return 1, 2, 3", "from 4.48"),
    ("KV307", T + "def f(self, hidden_states, past_key_value): return 1, 2", "from 4.56"),
    (
        "KV307",
        f"from {LLAMA} import LlamaAttention as A\nclass B(A):\n"
        "  def forward(self, hidden_states, past_key_values): ...",
        "from 5.24",
    ),
    ("KV308", f"from {LLAMA} import LlamaRotaryEmbedding as R\nR(64, base=10000)", "from 4.48"),
    ("KV308", f"from {LLAMA} import apply_rotary_pos_emb as f\nf(q, k, cos, sin, position_ids)", "from 5.0"),
    (
        "KV101",
        "import kvcompat\nkvcompat.install()\ndef f():\n    from transformers import Constraint as C\n    C()",
        "from 5.0",
    ),
    ("KV401", "setup(install_requires=['torch', 'transformers>=4.36,<4.45'])", "from 4.45"),
    ("KV401", "require_version('transformers==4.40.2')", "from 4.41"),
]

NEAR_MISSES = [
    ("KV101", DYNAMIC),
    ("KV101", "from .transformers import HybridCache"),
    ("KV101", "from my_transformers import HybridCache"),
    ("KV101", "from kvcompat import HybridCache"),
    ("KV101", "text = 'from transformers import HybridCache'  # transformers.HybridCache"),
    ("KV101", T + "transformers.HybridCache = Mine"),
    ("KV101", "try:\n    from transformers import HybridCache\nexcept ImportError:\n    HybridCache = None"),
    ("KV101", "if TYPE_CHECKING:\n    from transformers import HybridCache"),
    ("KV101", T + "if parse(transformers.__version__) < five:\n    from transformers import HybridCache"),
    ("KV101", "if is_transformers_version('<', '5'):\n    from transformers import HybridCache"),
    ("KV101", "from kvcompat import install\ninstall()\nfrom transformers import HybridCache"),
    ("KV102", f"from {LLAMA} import *\ndef f(x): return len(LlamaForCausalLM(x))"),
    ("KV102", "from transformers import *\nrepeat_kv(1)"),
    ("KV103", AVAILABLE + "if have('x')[0]: pass"),
    ("KV103", AVAILABLE + "found, version = have('x', return_version=True)"),
    ("KV103", AVAILABLE + "result = have('x', True)"),
    ("KV103", AVAILABLE + "r = have('x')\nok = r[0] if isinstance(r, tuple) else r"),
    ("KV103", T + "def _is_package_available(name): return True\nif _is_package_available('x'): pass"),
    ("KV201", T + "class Mine:\n    def f(self): self.key_cache = []\ndef g(cache): return cache.key_cache"),
    ("KV201", T + "n = tokenizer.get_max_length() + cache_config.max_batch_size + engine.max_batch_size"),
    ("KV201", "k = attention.key_cache"),
    ("KV201", "from kvcompat import DynamicCache\nc = DynamicCache.from_legacy_cache(p)\nc.key_cache[0]"),
    ("KV201", "def f(cache):\n    if hasattr(cache, 'layers'): return cache.layers\n    return cache.key_cache"),
    ("KV201", "try:\n    past_key_values.seen_tokens\nexcept AttributeError:\n    pass"),
    ("KV201", "import kvcompat\ndef f(cache): return cache.key_cache\nif main:\n    kvcompat.install()"),
    ("KV202", T + "k = past_key_value[0]"),
    ("KV202", T + "for layer in past_key_values: pass"),
    ("KV202", "def forward(past_key_values): return past_key_values[0]"),
    ("KV202", "from kvcompat import DynamicCache\npast_key_values = DynamicCache()\npast_key_values[0]"),
    ("KV203", "from transformers import Cache\nCache(layers=[])"),
    ("KV203", STATIC + "StaticCache(config, 64), StaticCache(config=config, max_batch_size=1, max_cache_len=8)"),
    ("KV203", T + "from diskcache import Cache\nCache()"),
    ("KV204", "from transformers import Cache\nclass C(Cache):\n    def __init__(s): super().__init__(layers=[])"),
    ("KV204", DYNAMIC + "class C(DynamicCache):\n    def size(self): return 1"),
    ("KV204", "from kvcompat import Cache\nclass C(Cache):\n    def f(self): self.key_cache.append(1)"),
    ("KV205", T + "cache.crop(-1), cache.crop(-length), cache.crop(tokens_to_remove), image.crop(12)"),
    ("KV206", "import kvcompat\nkvcompat.attach(model)\nkvcompat.SinkCache(8, 2)"),
    ("KV301", MODEL + "class M(PreTrainedModel, GenerationMixin):\n" + PREPARE.format("", 1)),
    ("KV301", "from transformers import LlamaForCausalLM\nclass M(LlamaForCausalLM):\n" + PREPARE.format("", 1)),
    ("KV301", MODEL + "class M(PreTrainedModel): pass"),
    ("KV302", T + "class M:\n" + PREPARE.format(", past_key_values, cache", 1)),
    ("KV302", T + "class M:\n" + PREPARE.format(", **kwargs", 1)),
    ("KV303", T + "class M:\n    def get_head_mask(self): pass\n    def f(self): self.get_head_mask()"),
    ("KV304", BUFFER.format("")),
    ("KV304", BUFFER.format(", persistent=False") + "    def _init_weights(self, module): module.f.fill_(1)"),
    ("KV304", T + "class R:\n    def __init__(self): self.register_buffer('f', 1, persistent=False)"),
    ("KV305", MODEL + "class M(PreTrainedModel):\n    _tied_weights_keys = {'lm_head.weight': 'embed.weight'}"),
    ("KV305", WHOLE.format("self.post_init()")),
    ("KV306", T + "config.rope_scaling = None\nbase = config.rope_theta\nif args.rope_scaling is None: pass"),
    ("KV306", T + "if config.rope_scaling is None or config.rope_parameters: pass"),
    ("KV307", T + "class Own:\n    def forward(self, hidden_states, past_key_value): return 1, 2, 3"),
    ("KV307", T + "def f(self, hidden_states, past_key_value, cache): return 1, 2"),
    ("KV401", "setup(install_requires=['transformers>=4.36', 'sentence-transformers==3.1'])"),
    ("KV308", f"import {LLAMA} as m\nm.LlamaRotaryEmbedding(config), m.apply_rotary_pos_emb(q, k, cos, sin, 2)"),
    (
        "KV101",
        "import kvcompat\nkvcompat.install()\nfrom transformers.onnx import OnnxConfig\nclass C(OnnxConfig): ...",
    ),
    ("KV203", STATIC + "StaticCache(config, 64, True)"),
    ("KV401", "print('transformers==4.40 was used for the paper')"),
]


def scan(source, **selection):
    return scan_source(textwrap.dedent(source).encode(), Selection(**selection))


@pytest.mark.parametrize(("code", "source", "releases"), CASES)
def test_rule_finds_its_case(code, source, releases):
    assert [(found.code, str(found.releases)) for found in scan(source)] == [(code, releases)]


@pytest.mark.parametrize(("code", "source"), NEAR_MISSES)
def test_near_miss(code, source):
    assert scan(source) == []


def test_every_rule_has_a_case_and_a_near_miss():
    codes = sorted(rule.code for rule in RULES)
    assert sorted({case[0] for case in CASES}) == sorted({miss[0] for miss in NEAR_MISSES}) == codes


def test_columns_count_characters_from_one():
    assert [found.at for found in scan("x = 1\né = 'ü'; past_key_values.seen_tokens")] == [(2, 10)]


def test_a_form_feed_or_a_line_separator_is_no_line_end():
    assert [found.at for found in scan("x = '\x0c\u2028'\npast_key_values[0]  # kvcompat: ignore[KV101]")] == [(2, 1)]


@pytest.mark.parametrize(("comment", "count"), [("ignore", 0), ("ignore[KV101, KV202]", 0), ("ignore[KV101]", 1)])
def test_ignore_comment(comment, count):
    assert len(scan(f"past_key_values[0]  # kvcompat: {comment}")) == count


@pytest.mark.parametrize(("target", "count"), [((4, 57), 0), ((5, 0), 1), ((5, 4), 1), ((5, 5), 0), ((5, 10), 0)])
def test_target(target, count):
    assert len(scan("from transformers.cache_utils import SlidingWindowCache", target=target)) == count


def test_installed_hides_only_what_install_restores():
    (found,) = scan("from transformers import AdamW, HybridCache", installed=True)
    assert "AdamW" in found.message


@pytest.mark.parametrize(
    ("line", "first_excluded"),
    [
        ("transformers==4.40.2", "4.41"),
        ("Transformers[torch] >= 4.36, < 4.45 ; python_version < '3.9'", "4.45"),
        ("transformers<=4.46.3", "4.47"),
        ("transformers<5", "5.0"),
        ("transformers==4.*", "5.0"),
        ("transformers==4.40.*", "4.41"),
        ("transformers~=4.40", "5.0"),
        ("transformers~=4.40.0", "4.41"),
        ("transformers (==4.9.0.dev0)", "4.10"),
        ("  - conda-forge::transformers=4.40", "4.41"),
        ('dependencies = ["torch<3", "transformers<4.50", "x<1"]', "4.50"),
        ('transformers = "^4.40"', "5.0"),
        ('transformers = "4.40.2"', "4.41"),
        ('transformers = { extras = ["torch"], version = ">=4.36,<4.48" }', "4.48"),
        ("transformers", None),
        ("transformers>=4.39.0,!=4.50.*", None),
        ("transformers>=4.36; python_version<'3.9'", None),
        ('transformers = "*"', None),
        ("sentence-transformers==3.3.1", None),
        ("transformers_stream_generator==0.0.4", None),
        ("torch  # transformers==4.40", None),
    ],
)
def test_pins(line, first_excluded):
    expected = [f"from {first_excluded}"] if first_excluded else []
    assert [str(found.releases) for found in pins_in_manifest([line])] == expected


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("a = out.past_key_values\nb = a\nc = copy.deepcopy(b)\nc[0]", [4]),
        (
            "def f(out, on):\n    a = None\n    a, b = out['past_key_values'] if on else a, 1\n    return a[0], b[0]",
            [4],
        ),
        ("class C:\n    def f(self): return self.held[0]\n    def g(self, o): self.held = o.past_key_values", [2]),
        ("if (a := out.past_key_values):\n    for k, v in a: pass\n    a.seen_tokens", [2, 3]),
        (DYNAMIC + "a = DynamicCache()\nb = a\nb[0]", [4]),
        ("def f(out): a = out.past_key_values\ndef g(a): return a[0]", []),
        ("a = len(out.past_key_values)\nb = a\na = b\nb[0]", []),
    ],
)
def test_a_cache_is_followed_through_assignments(source, lines):
    assert [found.at.line for found in scan(source)] == lines
