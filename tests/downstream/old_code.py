"""The table of old code for `compare.py`, and how to make a tiny model from each entry."""

import importlib
import inspect
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import scenarios

SIZES = {
    "vocab_size": scenarios.VOCAB,
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff", "dff"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_local_experts", "num_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    "head_dim": 8,
    "d_kv": 8,
    "rotary_dim": 4,
    "max_position_embeddings": 128,
    "n_positions": 128,
}
TOKENS = {"pad_token_id": scenarios.PAD, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class ModellingFiles:
    """A model folder with its own code, as on the hub, made from the files of an old transformers wheel."""

    release: str
    family: str
    model: str
    settings: dict = field(default_factory=dict)
    variant: str = ""
    quick: bool = False
    sdist = None

    @property
    def name(self):
        return "-".join(filter(None, (self.family, self.release, self.variant)))

    def write_code(self, folder):
        import transformers

        for kind in ("configuration", "modeling"):
            source = Path(transformers.__file__).parent / "models" / self.family / f"{kind}_{self.family}.py"
            code = re.sub(r"from \.\.\. import", "from transformers import", source.read_text())
            code = code.replace("from ...", "from transformers.").replace("from ..", "from transformers.models.")
            # The lists of checkpoints that 4.40 imports are no part of a model.
            code = re.sub(r"from transformers.models.deprecated._archive_maps import (\([^)]*\)|.*)", "", code)
            (folder / source.name).write_text(code)

    def create(self, folder):
        self.write_code(folder)
        sys.path.insert(0, str(folder.parent))
        code = next(path for path in folder.glob("modeling_*.py") if f"class {self.model}(" in path.read_text())
        cls = getattr(importlib.import_module(f"{folder.name}.{code.stem}"), self.model)
        accepted = inspect.signature(cls.config_class.__init__).parameters
        config = cls.config_class(**{**{k: v for k, v in SIZES.items() if k in accepted}, **TOKENS, **self.settings})
        scenarios.randomise(cls(config)).save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())
        saved["auto_map"] = {
            "AutoConfig": f"{cls.config_class.__module__.rpartition('.')[2]}.{cls.config_class.__name__}",
            "AutoModelForCausalLM": f"{code.stem}.{self.model}",
        }
        (folder / "config.json").write_text(json.dumps(saved))
        return cls.from_pretrained(folder)  # the auto classes of old releases insist on flash_attn for such files

    def load(self, folder):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules"), "the shipped class was loaded instead"
        return model

    scenarios, required = scenarios.ALL, scenarios.REQUIRED


@dataclass(frozen=True)
class MInference:
    """The shipped Llama, patched by MInference with one of its caches."""

    kv_type: str
    settings: dict = field(default_factory=dict)
    quick: bool = False
    release = "4.48"
    sdist = "minference==0.1.6.0"

    @property
    def name(self):
        return f"minference-{self.kv_type}"

    def create(self, folder):
        import transformers

        sizes = ("vocab_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        config = transformers.LlamaConfig(hidden_size=64, **{name: SIZES[name] for name in sizes}, **TOKENS)
        scenarios.randomise(transformers.LlamaForCausalLM(config)).save_pretrained(folder)

    def load(self, folder):
        import cpu_kernels
        import transformers

        minference = cpu_kernels.import_minference()
        patch = minference.MInference("dense", "tiny", kv_type=self.kv_type, attn_kwargs=dict(self.settings))
        return patch(transformers.AutoModelForCausalLM.from_pretrained(folder))

    def long_prompt(model):
        return scenarios.generation(model, scenarios.tokens(40))

    def long_batch(model):
        return scenarios.generation(model, scenarios.tokens(40, rows=2))

    def long_beams(model):
        return scenarios.generation(model, scenarios.tokens(40), num_beams=2)

    required = (long_prompt, long_batch)
    scenarios = (*required, long_beams)


def _files(family, model, releases="4.36 4.40 4.44", quick="", **settings):
    variant = settings.pop("variant", "")
    return [ModellingFiles(r, family, model, settings, variant, r in quick) for r in releases.split()]


_EVICTING = {"window_size": 4, "max_capacity_prompt": 16, "kernel_size": 3}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TABLE = [
    *_files("llama", "LlamaForCausalLM", quick="4.36 4.44"),
    *_files("llama", "LlamaForCausalLM", variant="linear", rope_scaling={"type": "linear", "factor": 2.0}),
    *_files(
        "llama",
        "LlamaForCausalLM",
        "4.44",
        variant="llama3",
        rope_scaling={**_LLAMA3, "original_max_position_embeddings": 16},
        tie_word_embeddings=True,
    ),
    *_files("mistral", "MistralForCausalLM", quick="4.36", sliding_window=6),
    *_files("mixtral", "MixtralForCausalLM", quick="4.44"),
    *_files("phi3", "Phi3ForCausalLM", "4.44", quick="4.44"),
    *_files("falcon", "FalconForCausalLM", quick="4.36"),
    *_files("gpt2", "GPT2LMHeadModel", quick="4.36"),
    *_files("gpt_neox", "GPTNeoXForCausalLM", quick="4.44"),
    MInference("dense", quick=True),
    MInference("snapkv", _EVICTING, quick=True),
    MInference("pyramidkv", _EVICTING),
    MInference("streamingllm", {"n_local": 8, "n_init": 4}),
    MInference("kivi", {"bits": 4, "group_size": 16, "residual_length": 16}),
]
