"""Random sequences of calls on an attached model, each compared with the uncached forward pass of an untouched one.

`python tests/differential/machine.py --calls 20000` runs it at length. A failure names the seed of its episode.
"""

import argparse
import contextlib
import copy
import pickle
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

import subjects
from harness import PAD, VOCAB, Interrupt, left_padded

import kvcompat
from kvcompat import CacheError
from kvcompat.adapters.release import within

# On both sides of the lengths at which rows share a start, padding is skipped, windows move and groups are quantised.
STARTS = (0, 1, 5, 20, 30, 60, 140, 300)
ENDS = (1, 1, 2, 4, 9, 30, 110)
STEPS_AN_EPISODE = 30


class Episode:
    """One model, one cache and their history."""

    def __init__(self, seed, folder, compiles=False, device="cpu", fast=False):
        self.chance = chance = random.Random(seed)
        self.family = "llama" if compiles else self.pick(subjects.families(), subjects.WEIGHTS)
        kinds = ["configured", "static"] if compiles else subjects.caches_for(self.family)
        self.kind, self.folder, self.device = self.pick(kinds, subjects.CACHE_WEIGHTS), folder, device
        self.reference = copy.deepcopy(subjects.prototype(self.family)).to(device)
        self.model = kvcompat.attach(copy.deepcopy(self.reference), fast=fast)
        self.options, self.compiles = {}, compiles
        if compiles:
            self.compile()
        self.cache, self.log, self.counts = self.new_cache(), [], Counter()
        self.documents = [self.random_ids(300), self.random_ids(300)]
        self.documents.append(torch.cat([self.documents[0][:25], self.random_ids(275)]))
        self.text = None
        """The (rows, tokens) ids that the cache holds, if a forward pass may go on from them."""
        self.last = self.documents[0][None, :10]
        self.version = self.cache_version = (frozenset(), None)
        """The edits that the models have, and their hook; and the same for the cache's contents."""
        self.hook, self.handles, self.must_continue = None, [], False
        self.with_store = chance.random() < 0.25 and not compiles
        self.store = None
        if self.with_store:
            self.open_store()

    def pick(self, options, weights):
        return self.chance.choices(options, [weights.get(each, 1) for each in options])[0]

    def random_ids(self, *shape):
        generator = torch.Generator().manual_seed(self.chance.getrandbits(32))
        return torch.randint(3, VOCAB, shape, generator=generator).to(self.device)

    def new_cache(self):
        return subjects.CACHES[self.kind](self.model)

    def compile(self):
        torch.compiler.reset()
        if self.kind == "static" and within("4.53") and self.chance.random() < 0.5:
            self.options["compile_config"] = config = transformers.CompileConfig(backend="eager", mode=None)
            config._compile_all_devices = True  # as `generate` does by itself on a GPU
        else:
            self.model.forward = torch.compile(self.model.forward, backend="eager", dynamic=True)

    # The oracle.

    def uncached(self, ids):
        mask = (ids != PAD).long()
        positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        return self.reference(ids, attention_mask=mask, **positions, use_cache=False).logits

    def compare(self, got, right):
        got, right = (each.float().log_softmax(-1) for each in (got, right))
        error = float((got - right).abs().max())
        assert error < (0.5 if self.kind in ("quantized", "compressed") else 2e-3), f"the logits are off by {error}"

    # Prompts.

    def prompts(self):
        chance = self.chance
        if self.must_continue or chance.random() < 0.25:  # the next turn of the last conversation
            rows = self.last if self.must_continue or chance.random() < 0.7 else self.last.flip(0)
            if rows.shape[1] < 380 or self.must_continue:
                return torch.cat([rows, self.random_ids(len(rows), chance.choice((1, 3, 20)))], 1), "left"
        start = chance.choice(self.documents)[: chance.choice(STARTS)]
        count = chance.choice((1, 1, 1, 2, 3, 4))
        layout = chance.choice(("left", "left", "left", "even", "middle", "right"))
        sizes = [chance.choice(ENDS) for _ in range(count)]
        word = self.random_ids(chance.choice((0, 0, 2)))  # questions that begin alike
        ends = [torch.cat([word, self.random_ids(sizes[0] if layout == "even" else size)]) for size in sizes]
        if layout == "middle":
            return torch.cat([start.expand(count, -1), left_padded(*(end[None] for end in ends))], 1), layout
        own = [chance.choice(self.documents)[: len(start)] if chance.random() < 0.15 else start for _ in ends]
        rows = [torch.cat([first, end])[None] for first, end in zip(own, ends, strict=True)]
        if layout == "right":
            return left_padded(*(row.flip(1) for row in rows)).flip(1), layout
        return left_padded(*rows), layout

    def mode(self, ids):
        """Options of `generate`."""
        modes = [{}, {}, {}, {"do_sample": True, "num_return_sequences": 2}, {"embeds": True}]
        modes += (
            [{"num_beams": 2}] * 2 + [{"prefill_chunk_size": 16}] * within("5.27") + [{"output_hidden_states": True}]
        )
        mode = self.chance.choice(modes + [{"prompt_lookup_num_tokens": 3}] * 2 * (len(ids) == 1))
        # On 4.x, `generate` feeds a prompt of one embedding again in every step, with any cache or none.
        mode = {} if "embeds" in mode and ids.shape[1] == 1 and not within("5.0") else mode
        by_row = self.hook is not None and self.hook.by_row
        recurrent_drafts = self.family == "linear" and "prompt_lookup_num_tokens" in mode
        return (
            {}
            if (by_row and "num_beams" in mode) or recurrent_drafts or self.must_continue or self.compiles
            else dict(mode)
        )

    def run_generate(self, model, ids, cache, mode, new):
        """The ids and scores of the last step, and what `generate` returns."""
        steps, options = [], {"do_sample": False, **mode}

        def watch(so_far, scores):
            steps.append((so_far.clone(), scores.clone()))
            return scores.index_fill(1, torch.tensor([PAD], device=scores.device), -1e4)

        embeds = options.pop("embeds", False)
        prompt = {"inputs_embeds": model.get_input_embeddings()(ids)} if embeds else {"input_ids": ids}
        options |= {"attention_mask": (ids != PAD).long(), "max_new_tokens": new, "min_new_tokens": None}
        options |= {"return_dict_in_generate": True, "output_logits": True, "logits_processor": [watch], "top_k": None}
        torch.manual_seed(0)
        output = model.generate(**prompt, **options, **({} if cache is None else {"past_key_values": cache}))
        if "num_beams" in mode:
            return steps[-1][0], steps[-1][1][:, None], None
        whole = torch.cat([ids, output.sequences], 1) if embeds else output.sequences
        return whole[:, :-1], torch.stack(output.logits, 1), whole

    # The calls.

    def generate(self, interrupt=None):
        (ids, layout), new = self.prompts(), self.chance.choice((1, 2, 3, 6))
        mode, cache = self.mode(ids), self.cache
        if self.chance.random() < (0.6 if self.with_store else 0.12) and not self.must_continue:
            cache = None
            mode |= (
                self.chance.choice(({}, {}, {}, {"cache_implementation": "static"}))
                if not mode and self.family != "linear"
                else {}
            )
        self.log.append(f"generate {tuple(ids.shape)} {layout} {mode} new={new} cache={cache is not None} {interrupt=}")
        before, comparable = self.cache.get_seq_length(), layout != "right" or bool((ids[:, -1] != PAD).all())
        try:
            with contextlib.nullcontext() if interrupt is None else Interrupt(interrupt):
                seen, scores, whole = self.run_generate(self.model, ids, cache, mode | self.options, new)
        except CacheError as error:
            assert cache is not None and self.may_refuse(ids, mode, new), f"refused: {error}"
            assert self.cache.get_seq_length() == before, "a refusal has changed the cache"
            self.counts["refused"] += 1
            if self.kind == "subclass" or self.must_continue:
                self.reset()
            return
        except KeyboardInterrupt:
            self.text = self.text if cache is None else None
            if self.must_continue:
                self.reset()
            return
        if comparable:
            self.check_generation(ids, cache, mode, new, seen, scores)
        if cache is not None:
            self.check_reuse(ids, mode)
            self.text = None if whole is None or not comparable or "embeds" in mode else whole[:, :-1]
            self.cache_version, self.must_continue, self.holds_embeddings = self.version, False, "embeds" in mode
        if whole is not None and comparable:
            self.last = whole[:4]

    def may_refuse(self, ids, mode, new):
        no_rollback = self.kind in (*subjects.WINDOWED, "budget") and "prompt_lookup_num_tokens" in mode
        overflows = self.kind == "static" and ids.shape[1] + new + 3 > subjects.STATIC_LENGTH
        # Under another embedding table, nothing shows that ids which continue embeddings are those embeddings.
        unproved = self.holds_embeddings and self.version != self.cache_version
        return no_rollback or overflows or unproved or self.kind == "subclass"

    def check_generation(self, ids, cache, mode, new, seen, scores):
        if cache is not None and self.kind in subjects.WINDOWED + subjects.EVICTING:
            # The conformance suite compares these with an uncached pass. Here a used cache must equal a new one.
            if self.kind in subjects.WINDOWED or not cache.last_reuse.reused:
                fresh = self.run_generate(self.model, ids, self.new_cache(), mode, new)
                assert self.kind == "compressed" or torch.equal(fresh[0], seen)
                self.compare(scores[:, 0], fresh[1][:, 0]) if torch.equal(fresh[0], seen) else None
            return
        if "embeds" in mode and seen.shape[1] < ids.shape[1]:
            seen = torch.cat([ids.repeat_interleave(len(seen) // len(ids), 0), seen], 1)
        self.compare(scores, self.uncached(seen)[:, -scores.shape[1] :])

    def check_reuse(self, ids, mode):
        """What can be reused is, so that all the above does not pass by computing everything."""
        reused, text = self.cache.last_reuse.reused, self.text
        self.counts["reusing"] += reused > 0
        plain = (
            self.kind in ("dynamic", "static", "quantized") and self.family.startswith("llama") and "embeds" not in mode
        )
        if (
            plain
            and text is not None
            and len(text) == len(ids) == 1
            and self.is_verified
            and self.version == self.cache_version
        ):
            width = min(text.shape[1], ids.shape[1] - 1)
            shared = int((text[0, :width] == ids[0, :width]).cumprod(0).sum())
            assert reused == (0 if self.hook else shared), self.cache.last_reuse
        self.is_verified = True

    is_verified = holds_embeddings = False

    def interrupt(self):
        self.generate(interrupt=self.chance.choice((30, 300, 600, 900, 1500)) + self.chance.randrange(300))

    def forward(self):
        if self.text is None and self.cache.get_seq_length():
            return self.generate()
        count, cache = self.chance.choice((1, 1, 1, 3, 40)), self.cache
        if self.text is None:
            new = self.prompts()[0]
            new = new if (new[:, -1] != PAD).all() else self.random_ids(1, 30)
            ids, self.cache_version, self.is_verified = new, self.version, True
        else:
            by_row = self.hook is not None and self.hook.by_row
            rows = len(self.text) if len(self.text) > 1 or by_row else self.chance.choice((1, 1, 3))
            new = self.random_ids(rows, count)
            ids = torch.cat([self.text.expand(rows, -1), new], 1)
        self.log.append(f"forward {tuple(new.shape)} after {ids.shape[1] - new.shape[1]}")
        mask, before = (ids != PAD).long(), cache.get_seq_length()
        options = {
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, before:],
            "use_cache": True,
        }
        edited, stale = self.version[0] != self.cache_version[0], self.version != self.cache_version
        try:
            logits = self.model(new, past_key_values=cache, **options).logits
        except CacheError as error:
            overflows = self.kind == "static" and ids.shape[1] > subjects.STATIC_LENGTH
            assert edited or overflows or self.cache_version[0] is None, f"refused: {error}"
            assert cache.get_seq_length() == before, "a refusal has changed the cache"
            return None
        assert (
            not (edited and new.shape[1] > 1 and self.cache_version[0] is not None)
            or self.compiles
            or self.must_continue
        ), "keys of other weights were continued"
        self.text, self.is_verified = ids, self.is_verified and new.shape[1] > 1 and not self.compiles
        if stale:  # as in transformers, the cache now has tokens of two models
            self.cache_version = (None, None)
        elif self.kind not in subjects.WINDOWED + subjects.EVICTING:
            real = new != PAD
            self.compare(logits[real], self.uncached(ids)[:, before:][real])
        self.last = ids[:4] if not self.must_continue else ids
        return None

    # Changes to the cache.

    def reset(self):
        self.cache.reset()
        self.text, self.must_continue = None, False

    def truncate(self):
        seen = self.cache.get_seq_length()
        length = max(seen - self.chance.choice((1, 2, 7, 50)), 1)
        if self.text is None or self.must_continue or (self.text[:, length - 1] == PAD).any():
            return
        try:
            self.cache.truncate(length)
        except CacheError:
            assert self.kind not in ("dynamic", "quantized") or self.family == "linear"
            assert self.cache.get_seq_length() == seen
        else:
            self.text = self.text[:, :length]

    def select(self):
        if self.text is not None and not self.must_continue and not (self.hook and self.hook.by_row):
            picks = [self.chance.randrange(len(self.text)) for _ in range(self.chance.randint(1, 4))]
            with contextlib.suppress(KeyboardInterrupt), Interrupt(self.chance.choice((-1, -1, 10, 20, 30, 45))):
                self.cache.batch_select_indices(picks)
                self.text = self.text[picks]
                return
            self.text = None

    def duplicate(self):
        def reloaded(cache):
            cache.save(self.folder / "cache")
            return kvcompat.load(self.folder / "cache", self.device)

        ways = [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
        way = self.chance.choice(ways + [reloaded] * 2 * (self.kind != "subclass"))
        original, self.cache = self.cache, way(self.cache)
        if self.chance.random() < 0.5:
            original, self.cache = self.cache, original
        if self.kind in ("dynamic", "configured", "static") and self.family != "linear" and original:
            original.layers[-1].values.zero_()
        original.reset()

    def temporary(self):
        before = self.text, self.cache_version, self.is_verified, self.must_continue, self.last
        with self.cache.temporary():
            self.chance.choice((self.generate, self.generate, self.forward, self.truncate))()
        self.text, self.cache_version, self.is_verified, self.must_continue, self.last = before

    def assign(self):
        """As old code rolls back: each tensor is replaced with a start of itself."""
        if self.kind == "dynamic" and self.family != "linear" and self.text is not None and not self.must_continue:
            length = max(self.text.shape[1] - self.chance.choice((0, 3)), 1)
            if (self.text[:, length - 1] != PAD).all():
                for layer in self.cache.layers:
                    layer.keys, layer.values = layer.keys[:, :, :length].clone(), layer.values[:, :, :length]
                self.text = self.text[:, :length]

    def through_tuples(self):
        """The tensors lose their record, so the next prompt must go on from them. No later one has to."""
        fits = self.kind == "dynamic" and self.family != "linear" and self.text is not None and len(self.text) <= 4
        if fits and self.version == self.cache_version and self.hook is None:
            self.cache = kvcompat.DynamicCache.from_legacy_cache(self.cache.to_legacy_cache())
            self.last, self.must_continue, self.is_verified = self.text, True, False
            self.generate()
            self.log.append("unrelated prompt")
            self.documents.insert(0, self.random_ids(300))
            self.documents, self.last = self.documents[:1], self.documents[0][None, :10]
            self.is_verified = False
            ids = self.documents[0][None, :20]
            seen, scores, whole = self.run_generate(self.model, ids, self.cache, {}, 2)
            self.check_generation(ids, self.cache, {}, 2, seen, scores)
            self.text, self.documents = whole[:, :-1], [*self.documents, self.random_ids(300)]

    def stack(self):
        fits = self.kind in ("dynamic", "configured", "static") and self.family != "linear" and not self.hook
        if (
            fits
            and self.text is not None
            and len(self.text) < 4
            and self.version == self.cache_version
            and not self.compiles
        ):
            ids, other = self.chance.choice(self.documents)[None, : self.chance.choice((5, 70))], self.new_cache()
            self.model(ids, past_key_values=other, use_cache=True)
            batch = kvcompat.stack([self.cache, other])
            self.last, self.is_verified = left_padded(self.text, ids), False
            self.cache, self.text = (batch, self.last) if self.kind != "static" else (self.cache, self.text)

    # Changes to the models.

    def edit(self):
        edit = self.chance.choice(subjects.EDITS[:2] if self.compiles or self.hook else subjects.EDITS)
        # A weight and a swap do not commute, so the weight is only ever flipped in the first order.
        if not (edit is subjects.flip_one_weight and subjects.swap_modules in self.version[0]):
            edit(self.model), edit(self.reference)
            self.version = (self.version[0] ^ {edit}, self.version[1])
            self.log.append(edit.__name__)

    def steer(self):
        if self.compiles:
            return
        if self.hook is None:
            self.hook = subjects.Steering(by_row=self.chance.random() < 0.5)
            self.handles = [
                subjects.first_mlp(each).register_forward_hook(self.hook) for each in (self.model, self.reference)
            ]
        elif self.chance.random() < 0.3:
            self.hook.strength += 0.5
        else:
            self.hook = None
            for handle in self.handles:
                handle.remove()
        self.version = (self.version[0], self.hook and (self.hook, self.hook.strength))

    # The prefix store.

    def open_store(self):
        sizes = {"max_bytes": self.chance.choice((20_000, 150_000)), "max_disk_bytes": 400_000}
        self.store = kvcompat.PrefixStore(path=self.folder / "store", **sizes)
        kvcompat.attach(self.model, store=self.store)

    def restart(self):
        """With or without a chance to close the store, and perhaps with a file that was cut short."""
        if self.store is not None:
            assert self.store.nbytes <= 150_000
            if self.chance.random() < 0.6:
                self.store.close()
            elif files := sorted((self.folder / "store").rglob("*.safetensors")):
                victim = self.chance.choice(files)
                victim.write_bytes(victim.read_bytes()[: self.chance.randrange(2000)])
            self.open_store()

    def run(self):
        calls = {self.generate: 14, self.forward: 6, self.interrupt: 0 if self.compiles else 1.5, self.temporary: 1}
        changes = {self.truncate: 1.5, self.select: 1.5, self.duplicate: 2, self.assign: 1, self.through_tuples: 0.7}
        changes |= {
            self.stack: 0.7,
            self.reset: 0.3,
            self.edit: 1,
            self.steer: 1.2 if self.hook else 0.4,
            self.restart: 1.5,
        }
        while self.counts["calls"] < (8 if self.compiles else STEPS_AN_EPISODE):
            step = self.pick([*calls, *changes], calls | changes)
            self.log.append(step.__name__)
            step()
            self.counts["calls"] += step in calls
        return self.counts


def run_episode(seed, compiles=False, device="cpu", fast=False):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        episode = Episode(seed, Path(folder), compiles, device, fast)
        try:
            return episode.run()
        except Exception as error:
            history = "\n  ".join(episode.log[-7:])
            raise AssertionError(f"seed {seed}, {episode.family}, {episode.kind}: {error!r}\n  {history}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--compile-every", type=int, default=200, help="compile the model in one of so many episodes")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", message="kvcompat's")
    transformers.logging.set_verbosity_error()
    counts, seed = Counter(), args.seed
    while counts["calls"] < args.calls and counts["differences"] < 10:
        try:
            counts += run_episode(seed, seed % args.compile_every == args.compile_every - 1, args.device)
        except AssertionError as error:
            print(error, *traceback.format_tb(error.__cause__.__traceback__)[-2:], sep="\n", flush=True)
            counts.update(differences=1, calls=1)
        seed += 1
    print(f"transformers {transformers.__version__}, seeds {args.seed} to {seed - 1}: {dict(counts)}")
    return int(counts["differences"] > 0)


if __name__ == "__main__":
    sys.exit(main())
