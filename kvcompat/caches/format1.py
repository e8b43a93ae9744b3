"""Read the tree of a file of format 1, by rewriting it in format 2."""

import torch
from torch import Tensor

from kvcompat.caches.encoding import Tree
from kvcompat.reuse.codes import MEDIA
from kvcompat.reuse.fingerprint import SAMPLED_WEIGHTS
from kvcompat.storage.rolling import RollingTail

_RENAMED_SETTINGS = {"window_length": "window", "num_sink_tokens": "sinks"}
_EMPTY_LAYER: Tree = {"spans": [], "shift": None, "keys": None, "values": None, "start": 0, "rows": None}
_EMPTY_LAYER |= {"real_tokens": None, "zeros_until": 0, "group_offset": 0, "left_padding": None, "lasting": None}
_EMPTY_LAYER |= {"scorer_state": {}, "attention_scale": 1.0}


def migrated(tree: Tree) -> Tree:
    if tree["class"] == "EncoderDecoderCache":
        return {**tree, "self": migrated(tree["self"]), "cross": migrated(tree["cross"])}
    settings = {_RENAMED_SETTINGS.get(name, name): value for name, value in tree["settings"].items()}
    layers = [
        {
            "window": each["window"],
            **({"native": each["contents"]} if each["foreign"] else _layer(each["contents"], settings)),
        }
        for each in tree["layers"]
    ]
    return {**tree, "settings": settings, "layers": layers, "record": _record(tree["history"], "window" in settings)}


def _record(history: Tree, is_hashed: bool) -> Tree:
    codes, length, media = history["codes"], history["length"], history["media"]
    folded = length if is_hashed else 0
    if not is_hashed:  # which media it had is not known, so they match none that a prompt brings
        with_media = (codes >= 0) & (torch.arange(codes.shape[1], device=codes.device) < media)
        codes = torch.where(with_media, codes | MEDIA, codes)
    fingerprint = history["model"] and {"model": {SAMPLED_WEIGHTS: history["model"]}, "conditions": {}}
    return {
        "length": length,
        "codes": codes[:, :0] if is_hashed else codes,
        "fingerprint": fingerprint,
        "folded": folded,
        "folded_hash": codes if folded else None,
        "trusted": 0,
        "unverified_from": None,
        "rescaled": False,
        "pinned": 0,
        "blocks": [],
        "has_soft_prompt": False,
        "media_stop": media,
        "offsets": history.get("offsets"),
    }


def _layer(old: Tree, settings: Tree) -> Tree:
    if "sides" not in old:
        return _growing(old)
    if not old["sides"]:
        return _EMPTY_LAYER
    keys, values = old["sides"]
    if "counts" in old:  # the ring as it lay
        ring = RollingTail(settings["window"], settings["sinks"])
        ring.memory, ring.counts = old["sides"], old["counts"]
        keys, values = ring.read()
    start = old["seen"] - keys.shape[2]
    return {**_EMPTY_LAYER, "keys": keys, "values": values, "start": start, "real_tokens": old.get("counts")}


def _growing(old: Tree) -> Tree:
    keys, values = (
        each if isinstance(each, Tensor) and each.numel() else None for each in (old["keys"], old["values"])
    )
    spans, start, shift = [_span(old["body"])] if old["body"] else [], old["offset"], None
    if old["shift"] and keys is not None and values is not None:
        # Each row's padding lay after all the tokens that the rows share. It now lies at the start of the tail.
        pads, shared = old["shift"]["pads"][:, None], old["shift"]["prefix"] - start
        slot = torch.arange(keys.shape[2], device=pads.device)
        source = torch.where(slot < pads, slot + shared, torch.where(slot < pads + shared, slot - pads, slot))
        keys, values = (each.take_along_dim(source[:, None, :, None], 2) for each in (keys, values))
        shift = pads[:, 0].tolist()
    rows = len(spans[0]["lengths"]) // spans[0]["kv_heads"] * old["fanout"] if spans and keys is None else None
    return {
        **_EMPTY_LAYER,
        "spans": spans,
        "shift": shift,
        "keys": keys,
        "values": values,
        "start": start,
        "rows": rows,
        "group_offset": old.get("phase", 0),
        "left_padding": old.get("padding"),
        "scorer_state": old.get("notes", {}),
        "attention_scale": old.get("scale", 1.0),
        "lasting": old.get("context") and _growing(old["context"]),
    }


def _span(body: Tree) -> Tree:
    if body["kind"] == "prefix":
        rows, kv_heads, tokens, _ = body["keys"].shape
        place = {"start": body["start"], "stop": body["start"] + tokens, "kv_heads": kv_heads}
        tensors = {name: body[name].flatten(0, 2) for name in ("keys", "values")}
        return {
            **place,
            **tensors,
            "lengths": [tokens] * (rows * kv_heads),
            "columns": None,
            "scores": None,
            "packing": None,
        }
    slots, packing = body["slots"], None
    if "bits" in slots:
        packing = {"group_sizes": slots["sizes"], "value_width": slots["like"].shape[1], "dtype": slots["like"].dtype}
        for name in ("key", "value"):
            zero, scale = (each.contiguous() for each in slots[f"{name}_ranges"].unbind(1))
            zero, scale = (each if each.dtype == torch.float16 else each.float() for each in (zero, scale))
            packing |= {f"{name}_zero": zero, f"{name}_scale": scale, f"{name}_bits": slots["bits"]}
    lengths = [count for row in body["counts"] for count in row]
    place = {"start": 0, "stop": body["stop"], "kv_heads": len(body["counts"][0]), "lengths": lengths}
    tensors = {"keys": slots["keys"], "values": slots["values"], "columns": body["columns"], "scores": body["scores"]}
    return {**place, **tensors, "packing": packing}
