"""Caches as pytrees, so that `torch.export` takes them as inputs and returns them as outputs."""

import json
from typing import Any

from torch.utils import _pytree as pytree

from kvcompat.caches import contents, encoding
from kvcompat.storage.fixed import Fixed


def _tree(cache: Any) -> Any:
    if hasattr(cache, "cross_attention_cache"):
        return {"parts": [_tree(cache.self_attention_cache), _tree(cache.cross_attention_cache)]}
    return contents.layers_of(cache, lambda store: store.allocation() if isinstance(store, Fixed) else store.state())


def _cache(tree: Any) -> Any:
    if "parts" in tree:
        return contents.KINDS["EncoderDecoderCache"](*map(_cache, tree["parts"]))
    return contents.with_layers(tree)


def _flatten(cache: Any) -> tuple[list[Any], str]:
    outline, tensors = encoding.split(_tree(cache))
    return tensors, json.dumps(outline)


def _flatten_with_keys(cache: Any) -> tuple[list[tuple[Any, Any]], str]:
    tensors, context = _flatten(cache)
    return [(pytree.SequenceKey(index), tensor) for index, tensor in enumerate(tensors)], context


def register(kind: type) -> None:
    pytree.register_pytree_node(
        kind,
        _flatten,
        lambda tensors, context: _cache(encoding.merge(json.loads(context), list(tensors))),
        serialized_type_name=f"kvcompat.{kind.__name__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
