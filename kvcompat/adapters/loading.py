"""Load a pretrained model, or build a tiny one, and call it, in the same way on every release."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from kvcompat.adapters import inputs, models, release
from kvcompat.errors import CacheError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def tiny_model() -> Any:
    """A grouped-query model with random weights, large enough for a fault in a cache to show."""
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.15,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def pretrained(name: str, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """A causal language model, or an encoder-decoder, from the hub or from a folder."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise CacheError(f"cannot load model {name!r}: there is no such folder")
    options = {"trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        kind = transformers.AutoModelForCausalLM
        if getattr(config, "is_encoder_decoder", False):
            hears = hasattr(config, "num_mel_bins")
            kind = transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
        precision = {"dtype" if release.within("4.56") else "torch_dtype": dtype}
        return kind.from_pretrained(name, **precision, **options).eval()
    except Exception as error:  # the hub's clients and a folder's own code raise anything
        reason = " ".join(str(error).split()) or type(error).__name__
        if "trust_remote_code" in reason and not trust_remote_code:
            reason = "it has code of its own; if you trust that code, add --trust-remote-code"
        raise CacheError(f"cannot load model {name!r}: {reason}") from error


def tokenizer_of(name: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, ImportError) as error:
        raise CacheError(f"cannot load the tokenizer of {name!r}: {' '.join(str(error).split())}") from error


class Calls:
    """The argument names of one model."""

    def __init__(self, model: Any) -> None:
        self.parameters = inspect.signature(model.forward).parameters
        self.forward_keyword = inputs.cache_keyword(self.parameters) or "past_key_values"
        self.generate_keyword = models.generate_keyword(self.forward_keyword)

    def cached(self, cache: Any) -> dict[str, Any]:
        return {self.forward_keyword: cache, "use_cache": True}

    def generate(self, model: Any, **options: Any) -> Any:
        """The common `generate`: Whisper's own takes other arguments, and calls this."""
        options["logits_processor"] = transformers.LogitsProcessorList(options.get("logits_processor", []))
        if not release.within("4.38"):
            options.pop("cache_implementation", None)
        if hasattr(model.config, "num_mel_bins") and model.config.is_encoder_decoder:
            return transformers.GenerationMixin.generate(model, **options)
        return model.generate(**options)

    def last_logits(self, count: int = 1) -> dict[str, int]:
        return {name: count for name in inputs.LAST_LOGITS if name in self.parameters}

    def cache_position(self, start: int, stop: int, device: torch.device) -> dict[str, Any]:
        """For the releases whose static caches need to be told where to write."""
        wanted = "cache_position" in self.parameters
        return {"cache_position": torch.arange(start, stop, device=device)} if wanted else {}


def stock_dynamic(config: Any) -> Any:
    cls = transformers.cache_utils.DynamicCache
    return cls(config=config) if "config" in inspect.signature(cls.__init__).parameters else cls()


def stock_static(model: Any, rows: int, length: int) -> Any:
    cls = transformers.cache_utils.StaticCache
    if release.within("4.56"):
        return cls(config=model.config, max_cache_len=length)
    return cls(config=model.config, max_batch_size=rows, max_cache_len=length, device=model.device, dtype=model.dtype)
