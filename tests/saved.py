"""The caches in `format1/` and `format2/`, which every later release must open.

`python tests/saved.py` adds the caches that the folder of the current format lacks.
"""

from pathlib import Path

import torch
from harness import CACHES, decoder, static, step, whisper
from safetensors.torch import load_file, save_file

import kvcompat
from kvcompat.caches import files

FOLDER = Path(__file__).parent
IDS = (torch.arange(17)[None] * 37) % 90 + 3
KINDS = {
    **CACHES,
    "base": lambda model: kvcompat.Cache(),
    "offloaded-static": lambda model: kvcompat.OffloadedStaticCache(model.config, 2, 32),
    "encoder-decoder": lambda model: kvcompat.EncoderDecoderCache(kvcompat.DynamicCache(), static(model)),
}
ATTACHED = ("configured", "rolling", "sink", "keep", "budget", "keep-bits")


def noise(count, seed):
    """The same numbers with every torch, in [-0.5, 0.5)."""
    steps = torch.arange(count) + 1000 * seed
    return (steps * steps * 7919 + steps * 104_729) % 1009 / 1009 - 0.5


def model_for(name):
    """Its weights do not depend on how a release initialises them."""
    model = whisper() if name == "encoder-decoder" else decoder()
    for seed, (label, weight) in enumerate(sorted(model.named_parameters())):
        weight.data = noise(weight.numel(), seed).view_as(weight) + ("norm.weight" in label)
    return kvcompat.attach(model) if name in ATTACHED else model


def feed(model, cache, ids):
    if model.config.is_encoder_decoder:
        return step(model, noise(160, 1).view(1, 8, 20), cache, decoder_input_ids=ids)
    return step(model, ids, cache)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    folder = FOLDER / f"format{files.FORMAT}"
    folder.mkdir(exist_ok=True)
    known = folder / "next-logits.safetensors"
    logits = {name: each.clone() for name, each in load_file(known).items()} if known.exists() else {}
    for name in KINDS.keys() - logits.keys():
        model = model_for(name)
        cache = KINDS[name](model)
        feed(model, cache, IDS[:, :16])
        cache.save(folder / f"{name}.safetensors")
        logits[name] = feed(model, cache, IDS[:, 16:])
    save_file(logits, known)
