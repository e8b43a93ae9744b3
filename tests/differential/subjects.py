"""The models, caches and changes to a model that the state machine chooses from."""

import functools

import torch
from harness import decoder, linear_hybrid

import kvcompat
from kvcompat.adapters.release import within

STATIC_LENGTH = 420
SOFT = {"initializer_range": 0.2}
FAMILIES = {
    "llama": ("4.48", lambda: decoder(**SOFT)),
    "llama-eager": ("4.48", lambda: decoder(attn_implementation="eager", **SOFT)),
    "sliding": ("4.48", lambda: decoder("Mistral", sliding_window=24, **SOFT)),
    "partly-sliding": (
        "4.53",
        lambda: decoder("Gemma2", head_dim=8, sliding_window=24, attn_implementation="eager", **SOFT),
    ),
    "no-interface": ("4.48", lambda: decoder("Falcon", num_kv_heads=2, new_decoder_architecture=True, **SOFT)),
    "absolute-positions": ("4.53", lambda: decoder("GPT2", **SOFT)),
    "linear": ("5.14", linear_hybrid),
}
WEIGHTS = {"llama": 6, "sliding": 2, "no-interface": 2}


class Delegating(kvcompat.DynamicCache):
    def update(self, keys, values, layer_idx, cache_kwargs=None):
        return super().update(keys, values, layer_idx, cache_kwargs)


CACHES = {
    "dynamic": lambda model: kvcompat.DynamicCache(),
    "configured": lambda model: kvcompat.DynamicCache(config=model.config),
    "repeat": lambda model: kvcompat.DynamicCacheWithRepeat(config=model.config),
    "offloaded": lambda model: kvcompat.OffloadedCache(model.config),
    "static": lambda model: kvcompat.StaticCache(model.config, 8, STATIC_LENGTH),
    "quantized": lambda model: kvcompat.QuantizedCache(8, 8, 16, config=model.config),
    "subclass": lambda model: Delegating(config=model.config),
    "rolling": lambda model: kvcompat.RollingCache(48, 2),
    "sink": lambda model: kvcompat.SinkCache(48, 2),
    "keeps-all": lambda model: kvcompat.CompressedCache(model, "keydiff", keep=1.0),
    "compressed": lambda model: kvcompat.CompressedCache(model, "knorm", keep=0.5, bits=8),
    "budget": lambda model: kvcompat.CompressedCache(model, "h2o", budget=40),
}
CACHE_WEIGHTS = {"dynamic": 3, "configured": 4, "static": 3}
NEED_INTERFACE = ("rolling", "sink", "keeps-all", "compressed", "budget")
WINDOWED, EVICTING = ("rolling", "sink"), ("compressed", "budget")


def families():
    return [name for name, (release, _) in FAMILIES.items() if within(release)]


def caches_for(family):
    unfit = {"no-interface": NEED_INTERFACE, "absolute-positions": ("sink",)}.get(family, ())
    return [name for name in CACHES if name not in unfit]


@functools.cache
def prototype(family):
    model = FAMILIES[family][1]()
    model.generation_config.cache_implementation = None
    return model


def first_mlp(model):
    return next(module for name, module in model.named_modules() if name.endswith(".0.mlp"))


def flip_one_weight(model):
    """Through `.data`, which no version counter sees. Doing it twice restores the model."""
    next(first_mlp(model).parameters()).data[1].neg_()


def flip_an_embedding(model):
    model.get_input_embeddings().weight[3:40:2].neg_()


def swap_modules(model):
    first, second = (
        module for name, module in model.named_modules() if name.endswith((".0", ".1")) and hasattr(module, "mlp")
    )
    first.mlp, second.mlp = second.mlp, first.mlp


EDITS = (flip_one_weight, flip_an_embedding, swap_modules)


class Steering:
    """A hook with state: it adds a vector of some strength, to all rows or to all but the first."""

    def __init__(self, by_row):
        self.by_row, self.strength = by_row, 1.0

    def __call__(self, module, args, output):
        hidden = output[0] if isinstance(output, tuple) else output
        steered = hidden + self.strength * torch.linspace(-1, 1, hidden.shape[-1], device=hidden.device)
        steered = torch.cat([hidden[:1], steered[1:]]) if self.by_row else steered
        return (steered, *output[1:]) if isinstance(output, tuple) else steered
