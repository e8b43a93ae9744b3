"""The arguments of a model's `forward`: which of them enter the keys, and how to cut them to some columns."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcompat.adapters import upstream
from kvcompat.adapters.native import map_tensors, tensors_in
from kvcompat.adapters.upstream import Config, Inputs
from kvcompat.errors import CacheError

CACHE_NAMES = ("past_key_values", "cache", "cache_params")
LAST_LOGITS = ("logits_to_keep", "num_logits_to_keep")
PER_TOKEN_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
PER_TOKEN = frozenset({"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", *TOKEN_TYPES})
# These do not enter the keys: they are for decoding only, or say what to return.
NEUTRAL = frozenset({*CACHE_NAMES, *LAST_LOGITS, *PER_TOKEN_OUTPUTS, "labels", "shift_labels", "num_items_in_batch"})
NEUTRAL |= {"use_cache", "return_dict", "is_first_iteration", "next_sequence_length", "tokenizer"}
NEUTRAL |= {"inputs", "negative_prompt_ids", "negative_prompt_attention_mask", "rope_deltas"}
NEUTRAL |= {"eos_token_id", "pad_token_id", "bos_token_id"}
FLASH_LENGTHS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})
"""These follow from the mask and the positions."""
NEUTRAL |= FLASH_LENGTHS


class Signature(NamedTuple):
    """The parameters of a model's `forward`."""

    parameters: frozenset[str]
    positional: tuple[str, ...]
    keyword: str | None
    """The name under which it takes a cache."""
    prefix: str
    """What the names of the decoder's inputs start with."""


@lru_cache(maxsize=256)
def signature_of(forward: Callable[..., Any]) -> Signature:
    """`forward` is the function of a class, whose first parameter is `self`."""
    parameters = dict(list(inspect.signature(forward).parameters.items())[1:])
    positional = tuple(name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)
    prefix = "decoder_" if "decoder_input_ids" in parameters else ""
    return Signature(frozenset(parameters), positional, cache_keyword(parameters), prefix)


def cache_keyword(parameters: Any) -> str | None:
    named = [name for name in (upstream.KEYWORD, *CACHE_NAMES) if name in parameters]
    open_ended = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    return named[0] if named else upstream.KEYWORD if open_ended else None


def pop_cache(inputs: Inputs) -> Any:
    """Take the cache out of `inputs`, under whichever name it came."""
    found = None
    for name in CACHE_NAMES:
        cache = inputs.pop(name, None)
        if cache is not None and found is not None and cache is not found:
            raise CacheError("past_key_values= and cache= are two names of one argument; pass only one of them")
        if isinstance(cache, type):
            raise CacheError(f"{name}= takes a cache, not its class; pass {cache.__name__}(...)")
        found = found if cache is None else cache
    return found


def new_tokens(inputs: Inputs, prefix: str = "") -> Tensor | None:
    """The embeddings, or else the ids, that a decoder is given."""
    embeddings = inputs.get(f"{prefix}inputs_embeds")
    tokens = inputs.get(f"{prefix}input_ids") if embeddings is None else embeddings
    return tokens if isinstance(tokens, Tensor) and tokens.ndim > 1 else None


def media_in(inputs: Inputs) -> Inputs:
    """The inputs that have tensors but are not one for each token: images, sound, and what describes them."""
    return {name: inputs[name] for name in inputs.keys() - PER_TOKEN - NEUTRAL if tensors_in(inputs[name])}


def options_in(inputs: Inputs) -> Inputs:
    """The other inputs that may change what the model computes."""
    names = inputs.keys() - PER_TOKEN - NEUTRAL
    return {name: inputs[name] for name in names if not (_is_blank(inputs[name]) or tensors_in(inputs[name]))}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and all(map(_is_blank, value.values())))


def placeholder_ids(config: Config) -> list[int]:
    """The tokens that a multimodal model replaces with its media."""
    names = (f"{kind}_token_{ending}" for kind in ("image", "video", "audio") for ending in ("id", "index"))
    return [token for token in map(vars(config).get, names) if isinstance(token, int)]


def columns_of(inputs: Inputs, start: int, stop: int, whole_token_types: bool = False) -> Inputs:
    """The inputs for the tokens from `start` to `stop` of a step, whose mask may also cover earlier columns.

    Gemma 3 and its kin look up `whole_token_types` by column, as they do a mask.
    """
    tokens, part = new_tokens(inputs), dict(inputs)
    assert tokens is not None
    for name in PER_TOKEN & inputs.keys():
        if isinstance(tensor := inputs[name], Tensor):
            axis = 1 if name == "inputs_embeds" else tensor.ndim - 1
            before = tensor.shape[axis] - tokens.shape[1]
            first = 0 if name == "attention_mask" or (whole_token_types and name in TOKEN_TYPES) else before + start
            part[name] = tensor.narrow(axis, first, before + stop - first).contiguous()
    return part


def rows_of(inputs: Inputs, rows: slice) -> Inputs:
    """The inputs of text alone, for some of its rows."""
    part = dict(inputs)
    for name in PER_TOKEN & inputs.keys() - {"cache_position"}:
        if isinstance(tensor := inputs[name], Tensor):
            axis = 1 if name == "position_ids" and tensor.ndim == 3 else 0
            part[name] = tensor if tensor.shape[axis] == 1 else tensor[(slice(None),) * axis + (rows,)]
    return part


def unpadded(inputs: Inputs, ids: Tensor, seen: int) -> Inputs:
    """The inputs that feed one row of `ids` after `seen` tokens, with the other options of `inputs`."""
    columns = torch.arange(seen, seen + len(ids), device=ids.device)
    part = {**inputs, "input_ids": ids[None], "attention_mask": None, "position_ids": columns[None]}
    return part | ({} if inputs.get("cache_position") is None else {"cache_position": columns})


def repeat_rows(output: upstream.Output, copies: int) -> None:
    """Make a model's output that of a batch with each row repeated."""
    for name, value in list(output.items()):
        if name not in CACHE_NAMES:
            output[name] = map_tensors(value, lambda each: each.repeat_interleave(copies, 0) if each.ndim else each)
