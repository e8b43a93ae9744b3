"""Run by test_devices.py under torchrun: each cache gives, in a sharded model, what it gives in the whole one."""

import os
import sys
from pathlib import Path

import torch
import transformers
from harness import CACHES, decoder, generate, left_padded, same, tokens

import kvcompat

folder = Path(sys.argv[1])
torch.set_grad_enabled(False)
whole, ids = decoder(), left_padded(tokens(30), tokens(22, seed=2))
caches = {**CACHES, "static": lambda model: kvcompat.StaticCache(model.config, 4, 40)}
caches["pyramid"] = lambda model: kvcompat.CompressedCache(model, "knorm", keep=0.25, allocation="pyramid")
caches["shared budget"] = lambda model: kvcompat.CompressedCache(model, "keydiff", budget=8, allocation="shared")
caches["tova"] = lambda model: kvcompat.CompressedCache(model, "tova", keep=0.25)
caches["ratio"] = lambda model: kvcompat.CompressedCache(model, ratio=2)
right = {name: generate(whole, ids, make(whole), num_beams=2) for name, make in caches.items()}

sharded = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
for name, make in caches.items():
    print(name, file=sys.stderr)
    cache = make(sharded)
    same(generate(sharded, ids, cache, num_beams=2), right[name])
    if name == "dynamic":
        assert cache.layers[0].keys.shape[1] == 1, "each process holds its own key-value head"
(folder / f"done-{os.environ['RANK']}").touch()
torch.distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort the process while the interpreter shuts down
