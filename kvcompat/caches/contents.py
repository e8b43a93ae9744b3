"""A cache's state as the tree that docs/file-format.md describes, and back. The names here are those of the format."""

import json
from dataclasses import replace

import torch
from torch import Tensor

from kvcompat.adapters import native
from kvcompat.adapters.layer import Layer, StaticLayer
from kvcompat.adapters.plan import Planned
from kvcompat.caches import encoding
from kvcompat.caches.encoding import Tree as Tree
from kvcompat.caches.passes import NO_LAYER
from kvcompat.caches.policy import Policy
from kvcompat.caches.state import MAX_LAYERS, CacheState
from kvcompat.errors import CacheError
from kvcompat.reuse.fingerprint import Fingerprint
from kvcompat.reuse.record import NEVER, Record
from kvcompat.storage.codec import BITS, Codec, Packed, Plain, pack
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.span import Span

MAX_STATIC_BYTES = 2**38
"""A static cache is saved without its empty slots, so a small file can ask for a large allocation."""
_PACKED = ("key_zero", "key_scale", "group_sizes", "value_zero", "value_scale", "key_bits", "value_bits", "value_width")
_RECORD = (
    "length",
    "folded",
    "folded_hash",
    "trusted",
    "pinned",
    "has_soft_prompt",
    "media_stop",
    "offsets",
    "rescaled",
)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} do not fit together")


def describe_span(span: Span) -> Tree:
    span = span.compact()
    slots = span.slots
    packing = {name: getattr(slots, name) for name in (*_PACKED, "dtype")} if isinstance(slots, Packed) else None
    place = {"start": span.start, "stop": span.stop, "kv_heads": span.kv_heads, "lengths": span.lengths}
    tensors = {"keys": slots.keys, "values": slots.values, "columns": span.columns, "scores": span.scores}
    return {**place, **tensors, "packing": packing}


def span_from(tree: Tree) -> Span:
    """The kernels read a span by its addresses, so every size is checked."""
    keys, values, lengths, columns = tree["keys"], tree["values"], tree["lengths"], tree["columns"]
    slots: Codec = Plain(keys, values) if tree["packing"] is None else Packed(keys, values, **tree["packing"])
    count, width = sum(lengths), tree["stop"] - tree["start"]
    per_slot = [keys, values, *(each for each in (columns, tree["scores"]) if each is not None)]
    _require(keys.ndim == values.ndim == 2 and all(len(each) == count for each in per_slot), "a span's tensors")
    _require(lengths and min(lengths) >= 0 and not len(lengths) % tree["kv_heads"], "a span's lengths")
    inside = (
        set(lengths) == {width} if columns is None else ((columns >= tree["start"]) & (columns < tree["stop"])).all()
    )
    _require(inside and tree["start"] >= 0, "a span's columns")
    if isinstance(slots, Packed):
        groups, bits = slots.group_sizes, (slots.key_bits, slots.value_bits)
        _require(set(bits) <= set(BITS) and (groups > 0).all() and groups.sum() == count, "a span's groups")
        sizes = [
            pack(torch.zeros(0, own, dtype=torch.uint8), each).shape[1]
            for own, each in zip(slots.widths, bits, strict=True)
        ]
        _require(
            [keys.shape[1], values.shape[1]] == sizes and keys.dtype == values.dtype == torch.uint8, "a span's bits"
        )
        _require(slots.key_zero.shape == slots.key_scale.shape == (len(groups), slots.widths[0]), "the keys' scales")
        value_groups = slots.value_zero.shape[1]
        same = slots.value_zero.shape == slots.value_scale.shape == (count, value_groups)
        _require(same and value_groups and not slots.value_width % value_groups, "the values' scales")
    span = Span.of_runs(slots, lengths, tree["kv_heads"], tree["start"], tree["stop"], columns)
    return replace(span, scores=tree["scores"])


def describe_store(store: LayerStore) -> Tree:
    tail = store.tail
    keys, values = tail.read() if tail.rows and tail.seen > tail.offset else (None, None)
    return {
        "spans": [describe_span(span) for span in store.spans],
        "shift": store.shift,
        "keys": keys,
        "values": values,
        "start": tail.seen - (0 if keys is None else keys.shape[2]),
        "rows": tail.rows if keys is None else None,
        "real_tokens": tail.counts or None,
        "zeros_until": store.zeros_until,
        "group_offset": store.group_offset,
        "left_padding": store.left_padding,
        "scorer_state": store.scorer_state,
        "attention_scale": store.scale,
        "lasting": store.lasting and describe_store(store.lasting),
    }


def fill_store(store: LayerStore, tree: Tree) -> None:
    """`store` must be empty."""
    if tree["lasting"]:
        lasting = store.fork()
        fill_store(lasting, tree["lasting"])
        store.lasting = lasting
    keys, values, start = tree["keys"], tree["values"], tree["start"]
    store.spans, store.shift = tuple(map(span_from, tree["spans"])), tree["shift"] and tuple(tree["shift"])
    store.zeros_until, store.group_offset, store.scale = (
        tree["zeros_until"],
        tree["group_offset"],
        tree["attention_scale"],
    )
    store.left_padding, store.scorer_state = tree["left_padding"], tree["scorer_state"]
    if store.spans:
        rows, edges = tree["rows"] or len(keys), [span.start for span in store.spans[1:]]
        in_order = [span.stop for span in store.spans] == [*edges, start] and store.tail.can_be_sealed
        _require(in_order and not any(rows % span.rows for span in store.spans), "a layer's spans")
        _require(
            len({span.heads for span in store.spans}) == 1 and len(store.shift or [0] * rows) == rows, "a layer's rows"
        )
        store.tail = store.growing_tail.empty_at(start, rows)
    if keys is None:
        return
    store.check(keys, values)
    if start and not store.spans and store.tail.can_be_sealed and store.tail.window is None:
        # It was saved by a release whose layers slide, and this one's masks start at column 0.
        keys, values = (torch.nn.functional.pad(each, (0, 0, start, 0)) for each in (keys, values))
        store.zeros_until, start = start, 0
    store.tail.load(keys, values, start + keys.shape[2], tree["real_tokens"])


def describe_record(record: Record) -> Tree:
    return {
        **{name: getattr(record, name) for name in _RECORD},
        "codes": record.codes(),
        "fingerprint": record.fingerprint and record.fingerprint._asdict(),
        "unverified_from": None if record.unverified_from == NEVER else record.unverified_from,
        "blocks": record.blocks,
    }


def record_from(tree: Tree) -> Record:
    record = Record(chunks=(tree["codes"],), **{name: tree[name] for name in _RECORD})
    record.fingerprint = tree["fingerprint"] and Fingerprint(**tree["fingerprint"])
    record.unverified_from = NEVER if tree["unverified_from"] is None else tree["unverified_from"]
    record.blocks = tuple((start, stop) for start, stop in tree["blocks"])
    _require(tree["codes"].ndim == 2 and tree["codes"].shape[1] == record.length - record.folded, "the record's codes")
    return record


def _describe_layer(layer: object, for_export: bool) -> Tree:
    if not isinstance(layer, Layer):
        return {"window": None, "native": native.NativeLayer(layer).description()}
    window = layer.store.sliding_window
    if for_export and isinstance(layer, StaticLayer):  # the tensors themselves, for the exported program to write to
        return {"window": window, "memory": layer.tail.memory, "length": layer.tail.length, "rows": layer.tail.rows}
    return {"window": window, **describe_store(layer.noted_store())}


def describe(state: CacheState, policy: Policy, for_export: bool = False) -> Tree:
    """An exported program gets the layers alone."""
    if state.invalid_reason:
        raise CacheError(state.invalid_reason)
    tree = {
        "settings": policy.settings(state),
        "planned": [each.native and native.NativeLayer(each.native).description() for each in state.planned],
        "layers": [_describe_layer(layer, for_export) for layer in state.layers],
    }
    if for_export:
        return tree
    last_layer = None if state.passes.last_layer == NO_LAYER else state.passes.last_layer
    return {**tree, "record": describe_record(state.synced_record(state.seen)), "last_layer": last_layer}


def fill(state: CacheState, tree: Tree) -> None:
    """`state` must be new."""
    _require(len(tree["layers"]) <= MAX_LAYERS, "the layers")
    blanks = zip(tree["layers"], tree["planned"], strict=False)
    state.planned = tuple(Planned(layer["window"], blank and native.layer_from(blank)) for layer, blank in blanks)
    for saved in tree["layers"]:
        layer = native.layer_from(saved["native"]) if "native" in saved else state.make_layer(saved["window"])
        if "memory" in saved:
            layer.tail.use(saved["memory"], saved["length"])
            layer.tail.rows, layer.tail.length_is_newer = saved["rows"], True
        elif "native" not in saved:
            fill_store(layer.store, saved)
        state.layers.append(layer)
    if "record" in tree:
        state.record, state.loaded_layers = record_from(tree["record"]), len(state.layers) if state.rows else 0
        state.passes.last_layer = NO_LAYER if tree["last_layer"] is None else tree["last_layer"]


def check_allocation(tree: Tree) -> None:
    for part in ("self", "cross"):
        if part in tree:
            check_allocation(tree[part])
    settings, needed = tree.get("settings", {}), 0
    slots = settings.get("max_cache_len") or settings.get("window")
    for layer in tree["layers"] if slots else ():
        for held in (each for each in (layer.get("keys"), layer.get("values")) if each is not None):
            length = min(slots, layer["window"] or slots) if "max_cache_len" in settings else slots
            needed += (settings.get("max_batch_size") or len(held)) * length * held[0, :, 0].nbytes
    if needed > MAX_STATIC_BYTES:
        raise CacheError(f"it asks for an allocation of {needed:,} bytes, and the limit is {MAX_STATIC_BYTES:,}")


def flatten(tree: Tree) -> tuple[list[Tensor], str]:
    outline, tensors = encoding.split(tree)
    return tensors, json.dumps(outline)


def unflatten(tensors: list[Tensor], outline: str) -> Tree:
    tree: Tree = encoding.merge(json.loads(outline), tensors)
    return tree
