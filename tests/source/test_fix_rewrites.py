"""What `fix` makes of source, byte for byte."""

import pytest

from kvcompat import CacheError
from kvcompat.downstream.source.fixer import fix_source
from kvcompat.downstream.source.selection import Selection

pytest.importorskip("libcst")

INSTALL = "import kvcompat\n\nkvcompat.install()\n\n"
AVAILABLE = "from transformers.utils.import_utils import _is_package_available as have\n"
LLAMA = "transformers.models.llama.modeling_llama"

REWRITES = {
    "removed class": (
        "from transformers import HybridCache as H  # why\n",
        "from kvcompat import HybridCache as H  # why\n",
    ),
    "own cache needs no install": (
        "from transformers import AutoModel, DynamicCache\nc = DynamicCache()\nc.key_cache\n",
        "from transformers import AutoModel\nfrom kvcompat import DynamicCache\nc = DynamicCache()\nc.key_cache\n",
    ),
    "subclass": (
        "from transformers.cache_utils import Cache\nclass C(Cache):\n    def f(self) -> Cache | None: ...\n",
        "from kvcompat import Cache\nclass C(Cache):\n    def f(self) -> Cache | None: ...\n",
    ),
    "a class that is tested for stays": (
        "from transformers import Cache\nif isinstance(c, Cache): c.get_usable_length(1)\n",
        INSTALL + "from transformers import Cache\nif isinstance(c, Cache): c.get_usable_length(1)\n",
    ),
    "a class that is patched stays": (
        "from transformers import DynamicCache\nDynamicCache.update = f\ncache.key_cache\n",
        INSTALL + "from transformers import DynamicCache\nDynamicCache.update = f\ncache.key_cache\n",
    ),
    "a class that may be exported stays": (
        "from transformers import Cache, HybridCache\n",
        "from transformers import Cache\nfrom kvcompat import HybridCache\n",
    ),
    "comments in brackets": (
        "from transformers import (  # head\n    HybridCache,  # one\n"
        "    AutoModel,  # two\n    SinkCache,  # three\n)\n",
        "from transformers import (  # head\n    AutoModel,  # two\n)\n"
        "# one\n# three\nfrom kvcompat import HybridCache, SinkCache\n",
    ),
    "noqa": (
        "from transformers import HybridCache, AutoModel  # noqa: F401\n",
        "from transformers import AutoModel  # noqa: F401\nfrom kvcompat import HybridCache  # noqa: F401\n",
    ),
    "homes": (
        f"def f():\n\tfrom {LLAMA} import List, repeat_kv, CrossEntropyLoss\n",
        f"def f():\n\tfrom {LLAMA} import repeat_kv\n"
        "\tfrom typing import List\n\tfrom torch.nn import CrossEntropyLoss\n",
    ),
    "one line": (
        "if x: from transformers import A, HybridCache; y = 1\n",
        "if x: from transformers import A; from kvcompat import HybridCache; y = 1\n",
    ),
    "availability": (
        AVAILABLE + "x = 'é' and not have('a')\ndef is_b(): return (have('b'))",
        AVAILABLE
        + "x = 'é' and not have('a', return_version=True)[0]\ndef is_b(): return (have('b', return_version=True))[0]",
    ),
    "install follows the settings and the header": (
        '#!/usr/bin/env python\n"""Doc."""\nfrom __future__ import annotations\n'
        'import os\nos.environ["HF_HOME"] = "x"\n'
        "# why\nimport transformers\nout.past_key_values[0]\n",
        '#!/usr/bin/env python\n"""Doc."""\nfrom __future__ import annotations\n'
        'import os\nos.environ["HF_HOME"] = "x"\n'
        + "\n"
        + INSTALL
        + "# why\nimport transformers\nout.past_key_values[0]\n",
    ),
    "install goes above the definitions": (
        "import kvcompat\n\n\n@wrap\ndef a():\n    pass\ndef b(cache):\n    return cache.key_cache\n",
        "import kvcompat\n\nkvcompat.install()\n\n\n@wrap\ndef a():\n    pass\n"
        "def b(cache):\n    return cache.key_cache\n",
    ),
}

LEFT = {
    "install would not help": "import transformers\npast_key_values.crop(0)\n",
    "no certain rewrite": "from transformers import AdamW\n",
    "a result that is handed on": AVAILABLE + "report(have('a'))\n",
    "nowhere to put install": "from __future__ import annotations; past_key_values[0]\n",
}


def fixed(data):
    result = fix_source(data, Selection())
    return result.change[1] if result.change else data


@pytest.mark.parametrize(("before", "after"), REWRITES.values(), ids=REWRITES)
def test_rewrite(before, after):
    assert fixed(before.encode()).decode() == after
    assert fix_source(after.encode(), Selection()) == (None, [])


@pytest.mark.parametrize("source", LEFT.values(), ids=LEFT)
def test_left_alone_and_reported(source):
    result = fix_source(source.encode(), Selection())
    assert result.change is None
    assert len(result.left) == 1


def test_working_code_is_not_touched():
    assert fix_source(b"from transformers import DynamicCache\nDynamicCache()\n", Selection()) == (None, [])


def test_a_sink_cache_that_install_restores_is_reported_until_a_model_is_attached():
    result = fix_source(b"from transformers import SinkCache\nisinstance(SinkCache(8, 2), SinkCache)\n", Selection())
    assert result.change[1].startswith(INSTALL.encode())
    assert [found.code for found in result.left] == ["KV206"]


def test_a_moved_sink_cache_is_reported_until_a_model_is_attached():
    result = fix_source(b"from transformers import AutoModel, SinkCache\nSinkCache(8, 2)\n", Selection())
    assert [(found.code, found.at.line) for found in result.left] == [("KV206", 3)]


ENCODINGS = [("", "utf-8"), ("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1"), ("# coding: gbk\n", "gbk")]


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [*((*encoding, newline) for encoding in ENCODINGS for newline in ("\n", "\r\n")), ("", "utf-8", "\r")],
)
def test_encoding_and_line_ends_are_kept(header, encoding, newline):
    def saved(text):
        return (header + text).replace("\n", newline).encode(encoding)

    before = (
        "x = 'é'; from transformers import HybridCache\nfrom transformers import A, SinkCache\npast_key_values[0]\n"
    )
    after = (
        "x = 'é'; from kvcompat import HybridCache\n\n" + INSTALL + "from transformers import A\n"
        "from kvcompat import SinkCache\npast_key_values[0]\n"
    )
    assert fixed(saved(before)) == saved(after)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("if x: from transformers import (A,\n HybridCache, # why\n B)\n", "lose a comment"),
        ("from transformers import HybridCache\nx = " + "+".join("1" * 600), "nested too deeply"),
    ],
)
def test_what_cannot_be_rewritten_safely_is_refused(source, cause):
    with pytest.raises(CacheError, match=cause):
        fixed(source.encode())
