"""Which layers a model's config calls for."""

import inspect
from typing import Any, NamedTuple

import torch

from kvcompat.adapters import upstream
from kvcompat.adapters.upstream import StockLayer
from kvcompat.errors import CacheError

_SLIDING = ("sliding_attention", "chunked_attention")
_PLAIN = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Planned(NamedTuple):
    """One layer of a model, as far as its cache is concerned."""

    window: int | None = None
    native: StockLayer = None
    """transformers' own layer, if it holds more than keys and values."""


def text_config(config: Any) -> Any:
    if not hasattr(config, "to_dict"):
        raise CacheError(f"config must be a model's config, such as model.config, not {type(config).__name__}")
    if vars(config).get("is_encoder_decoder") and not {"decoder", "generator", "text_config"} & vars(config).keys():
        return config  # transformers would make a deep copy, to give the decoder's sizes the usual names
    try:
        return config.get_text_config(decoder=True)
    except (AttributeError, TypeError):  # before 4.45
        return getattr(config, "text_config", config)


def setting(config: Any, name: str) -> Any:
    """None if the text config lacks it, or has a value for each layer, in which case reading it would raise."""
    config = text_config(config)
    return None if name in (getattr(config, "per_layer_attributes", None) or ()) else getattr(config, name, None)


def layer_count(config: Any) -> int:
    """Of the decoder. Only what is set on the object counts: a name that it lacks may have a default on its class."""
    text = text_config(config)
    stated = (vars(each).get(name) for each in (text, config) for name in ("decoder_layers", "num_decoder_layers"))
    return next(filter(None, stated), None) or getattr(text, "num_hidden_layers", None) or 0


def from_stock(layers: list[Any]) -> list[Planned]:
    return [
        Planned(getattr(layer, "sliding_window", None)) if type(layer).__name__ in _PLAIN else Planned(native=layer)
        for layer in layers
    ]


def plan(config: Any) -> list[Planned]:
    if not upstream.BUILDS_LAYERS:
        return [Planned(window) for window in _windows(text_config(config), layer_count(config))]
    if not layer_count(config):  # old code, with a name of its own for the number
        return []
    layers = from_stock(upstream.DynamicCache(config=config).layers)
    if layers and getattr(config, "is_encoder_decoder", False):  # some releases count the encoder's layers
        layers += [Planned()] * (layer_count(config) - len(layers))
    return layers


def static_plan(config: Any, max_cache_len: int) -> list[Planned]:
    layers = plan(config) or [Planned()] * layer_count(config)
    native = [layer.native for layer in layers]
    if any(each is not None for each in native):
        stock = upstream.StaticCache(config=config, max_cache_len=max_cache_len).layers
        linear = [[isinstance(each, upstream.LinearLayer) for each in kind] for kind in (stock, native)]
        if linear[0] != linear[1]:
            raise CacheError("this release has no static form of this model's layers; upgrade, or use DynamicCache")
        return [mine if mine.native is None else Planned(native=its) for mine, its in zip(layers, stock, strict=True)]
    return layers


def _windows(config: Any, count: int) -> list[int | None]:
    """Before 4.56. Where the config is unclear the answer is None: keeping every token is always right."""
    window = getattr(config, "sliding_window", None)
    if types := getattr(config, "layer_types", None):
        window = window or getattr(config, "attention_chunk_size", None)
        return [window if kind in _SLIDING else None for kind in types]
    if getattr(config, "cache_implementation", None) == "hybrid":
        period = getattr(config, "sliding_window_pattern", 2)
        return [window if (index + 1) % period else None for index in range(count)]
    unclear = hasattr(config, "use_sliding_window") or hasattr(config, "sliding_window_pattern")
    return [None if unclear else window] * count


def has_local_attention(config: Any) -> bool:
    config = text_config(config)
    if types := getattr(config, "layer_types", None):
        return any(kind != "full_attention" for kind in types)
    names = ("sliding_window", "attention_chunk_size", "window_size")
    return getattr(config, "use_sliding_window", True) and any(getattr(config, name, None) for name in names)


def has_chunked_attention(config: Any) -> bool:
    return bool(getattr(text_config(config), "attention_chunk_size", None))


def has_position_bias(config: Any) -> bool:
    """Whether the model adds a bias for each column to its scores, as ALiBi and T5 do, or may for all we know."""
    settings = vars(text_config(config))
    return bool(settings.get("alibi")) or not any("rope" in name or "rotary" in name for name in settings)


def cuts_its_masks(config: Any) -> bool:
    """Whether this is Gemma 2 or its kin up to 4.52, whose sliding layers cut the mask to one window."""
    return not upstream.ASKS_MASK_SIZES and getattr(text_config(config), "cache_implementation", None) == "hybrid"


def _rescaling(config: Any) -> tuple[str, float]:
    config = text_config(config)
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = str(each.get("rope_type") or each.get("type"))
        if "dynamic" in kind:
            return "dynamic", float(config.max_position_embeddings)
        if kind in ("longrope", "su"):
            name = "original_max_position_embeddings"
            return "longrope", float(each.get(name) or getattr(config, name, config.max_position_embeddings))
    return "", float("inf")


def stable_positions(config: Any) -> float:
    """Up to this length, a key does not depend on how long the text is: past it, some rotary embeddings rescale."""
    return _rescaling(config)[1]


def longrope_switch(config: Any) -> float:
    """A text longer than this has other rotary frequencies in all its tokens, so earlier keys no longer hold."""
    kind, length = _rescaling(config)
    return length if kind == "longrope" else float("inf")


def has_special_layers(config: Any) -> bool:
    """Whether a cache without this config would lack layers that the model needs."""
    types = getattr(text_config(config), "layer_types", None) or ()
    return upstream.BUILDS_LAYERS and any(kind not in ("full_attention", *_SLIDING) for kind in types)


def idle_layers(config: Any) -> int:
    """How many of the last layers read another layer's keys, and so may be missing from a cache."""
    return getattr(text_config(config), "num_kv_shared_layers", 0) or 0


def last_position(config: Any) -> float:
    """How many positions the model was made for."""
    config = text_config(config)
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    return next((float(limit) for limit in limits if isinstance(limit, int) and limit > 0), float("inf"))


def learned_positions(model: Any) -> float:
    """The length of the model's table of absolute positions; infinite if it has none."""
    limit, tokens = last_position(model.config), model.get_input_embeddings()
    tables = (
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and module is not tokens and ("pos" in name or "wpe" in name)
    )
    return limit if any(0 <= table.num_embeddings - limit <= 2 for table in tables) else float("inf")


def stored_heads(config: Any, otherwise: int) -> set[int]:
    """How many heads a cache of this model may hold: latent attention stores one, and a process its share."""
    declared = "num_key_value_heads" in inspect.signature(type(text_config(config))).parameters
    heads = setting(config, "num_key_value_heads") if declared else None
    # Whisper's config gives its encoder's heads under this name, and some families vary them by layer.
    unclear = ("kv_lora_rank", "decoder_attention_heads", "swa_num_key_value_heads", "num_global_key_value_heads")
    if not isinstance(heads, int) or any(hasattr(text_config(config), name) for name in unclear):
        return {otherwise}
    return {heads, heads // torch.distributed.get_world_size()} if _distributed() else {heads}


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
