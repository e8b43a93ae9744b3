"""Users who take turns on one system prompt. Each request goes to every contender before the next one is made."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import kvcompat
from kvcompat.adapters import arguments, batching, loading, plan, release
from kvcompat.adapters.upstream import Inputs, Model
from kvcompat.bench import crowd, prose
from kvcompat.bench.machine import clock
from kvcompat.errors import CacheError
from kvcompat.verification.trial import distance
from kvcompat.verification.verifier import TOLERANCES

USERS, TURNS, SYSTEM_TOKENS, TURN_TOKENS, REPLY_TOKENS = 8, 6, 2000, 30, 16
TITLES = {
    "stock": "stock generate",
    "store": "PrefixStore",
    "capped": "PrefixStore, capped at a fifth",
    "caches": "a cache for each user",
    "batch": "generate_batch",
}
"""By the names that `--only` takes. The first that runs gives the replies that all conversations go on from."""


class Reply(NamedTuple):
    first_token: float
    """Seconds, as is `total`."""
    total: float
    tokens: list[int]
    """What the contender would have chosen at each step."""
    logits: Tensor | None
    """Of the first step."""


Contender = Callable[[int, Tensor, list[int] | None], Reply]
"""Takes the user, the prompt, and the reply to follow if there is one already."""


def _generate(
    model: Model, prompt: Tensor, follow: list[int] | None, new: int = REPLY_TOKENS, **options: object
) -> Reply:
    """Rounding may change a choice, so the tokens of `follow` are forced, and every contender does the same work."""
    stamps: list[float] = []
    logits: list[Tensor] = []

    def watch(so_far: Tensor, scores: Tensor) -> Tensor:
        stamps.append(clock(model.device))
        logits.append(scores)
        forced = None if follow is None else torch.tensor([[follow[len(stamps) - 1]]], device=scores.device)
        return scores if forced is None else scores.scatter(1, forced, torch.inf)

    inputs: Inputs = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt)[None], **options}
    inputs |= {"max_new_tokens": new, "eos_token_id": None, "do_sample": False, "pad_token_id": 0}
    calls, start = loading.Calls(model), clock(model.device)
    calls.generate(model, logits_processor=[watch], **inputs)
    return Reply(stamps[0] - start, clock(model.device) - start, [int(each.argmax()) for each in logits], logits[0])


class Contenders:
    """Stock `generate` and `generate_batch` have a model each, and ours share one."""

    def __init__(self, load: Callable[[], Model], longest: int, folder: str, stack: ExitStack) -> None:
        self.load, self.longest, self.folder, self.stack = load, longest, folder, stack
        self.model = kvcompat.attach(load())
        self.keyword = loading.Calls(self.model).generate_keyword
        self.nbytes: dict[str, Callable[[], int]] = {}
        self.store = kvcompat.PrefixStore(2**50, folder)

    def stock(self) -> Contender:
        model = self.load()
        return lambda user, prompt, follow: _generate(model, prompt, follow)

    def with_store(self, name: str, store: kvcompat.PrefixStore) -> Contender:
        self.nbytes[name] = lambda: store.nbytes
        return lambda user, prompt, follow: _generate(kvcompat.attach(self.model, store=store), prompt, follow)

    def capped(self) -> Contender:
        """At a fifth of the keys and values in the caches of all users, without their spare room."""
        cache = kvcompat.DynamicCache()
        self.model(
            torch.zeros(1, 1, dtype=torch.long, device=self.model.device), **loading.Calls(self.model).cached(cache)
        )
        by_token = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        return self.with_store("capped", kvcompat.PrefixStore(USERS * self.longest * by_token // 5))

    def caches(self) -> Contender:
        caches = [kvcompat.DynamicCache(config=self.model.config) for _ in range(USERS)]
        self.nbytes["caches"] = lambda: sum(cache.nbytes for cache in caches)
        return lambda user, prompt, follow: _generate(
            self.model, prompt, follow, REPLY_TOKENS, **{self.keyword: caches[user]}
        )

    def batch(self) -> Contender:
        engine = self.stack.enter_context(batching.one_at_a_time(self.load(), USERS * self.longest, REPLY_TOKENS))

        def reply(user: int, prompt: Tensor, follow: list[int] | None) -> Reply:
            start = clock(prompt.device)
            tokens, first = engine(prompt.tolist())
            return Reply(first - start, clock(prompt.device) - start, tokens, None)

        return reply

    def make(self, name: str) -> Contender:
        contender: Contender = self.with_store(name, self.store) if name == "store" else getattr(self, name)()
        return contender

    def after_restart(self, prompt: Tensor) -> float:
        """The seconds to open the folder and give a first token."""
        self.store.close()
        start = clock(prompt.device)
        self.store = kvcompat.PrefixStore(2**50, self.folder)
        opening = clock(prompt.device) - start
        return opening + _generate(kvcompat.attach(self.model, store=self.store), prompt, None, 1).first_token


def _first_token(replies: list[Reply]) -> float:
    return median(reply.first_token for reply in replies[1:])


def _row(name: str, replies: list[Reply], leader: list[Reply], nbytes: int | None, tolerance: float) -> Inputs:
    pairs = list(zip(replies, leader, strict=True))
    gaps = [distance(own.logits, its.logits) for own, its in pairs if own.logits is not None and its.logits is not None]
    return {
        "contender": TITLES[name],
        "first token ms": round(_first_token(replies) * 1e3, 1),
        "whole run s": round(sum(reply.total for reply in replies), 1),
        "held MB": nbytes and round(nbytes / 1e6, 1),
        "same replies": f"{sum(own.tokens == its.tokens for own, its in pairs)} of {len(pairs)}",
        "logits": None if not gaps else "agree" if all(gap <= tolerance for gap in gaps) else "DIFFER",
    }


def _summary(replies: dict[str, list[Reply]], nbytes: dict[str, int], restart: float | None) -> Inputs:
    total, ratios = {name: sum(reply.total for reply in each) for name, each in replies.items()}, {}
    if restart is not None and "stock" in replies:
        ratios["first token, speed-up over stock"] = _first_token(replies["stock"]) / _first_token(replies["store"])
        ratios["first token after a restart, speed-up over stock"] = _first_token(replies["stock"]) / restart
    for other in ("stock", "batch"):
        if {"store", other} <= total.keys():
            ratios[f"whole run, speed-up over {TITLES[other]}"] = total[other] / total["store"]
    for name in ("store", "capped"):
        if {name, "caches"} <= total.keys():
            ratios[f"{TITLES[name]}, share of the caches' bytes"] = nbytes[name] / nbytes["caches"]
            ratios[f"{TITLES[name]}, share of the caches' time"] = total[name] / total["caches"]
    return {name: round(ratio, 3 if ratio < 1 else 2) for name, ratio in ratios.items()}


def _model(args: Namespace, positions: int) -> Model:
    model = loading.pretrained(args.model, loading.DTYPES[args.dtype or "float32"])
    if model.config.is_encoder_decoder or positions > plan.learned_positions(model):
        raise CacheError(f"this benchmark needs a decoder-only model with {positions} positions; see --scale")
    return model.to(arguments.checked_device(args.device))


def _conversations(args: Namespace, names: list[str]) -> Inputs:
    system, turns = max(round(SYSTEM_TOKENS * args.scale), 2), min(max(round(TURNS * args.scale), 2), TURNS)
    longest, own = system + turns * (TURN_TOKENS + REPLY_TOKENS), USERS * (turns + 1) * TURN_TOKENS
    replies: dict[str, list[Reply]] = defaultdict(list)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        field = Contenders(partial(_model, args, longest + TURN_TOKENS), longest, folder, stack)
        text = torch.tensor(prose.token_ids(loading.tokenizer_of(args.model), system + own, args.text))
        text, contenders = text.to(field.model.device), {name: field.make(name) for name in names}
        chats, questions = [text[:system]] * USERS, text[system:].view(turns + 1, USERS, TURN_TOKENS)
        _generate(field.model, questions[0, 0], None, 2)  # so that no contender waits for the kernel to load
        for request in tqdm(range(turns * USERS), desc="bench", leave=False):
            (turn, user), follow = divmod(request, USERS), None
            prompt = torch.cat([chats[user], questions[turn, user]])
            for name, contender in contenders.items():
                replies[name].append(contender(user, prompt, follow))
                follow = follow or replies[name][-1].tokens
            chats[user] = torch.cat([prompt, prompt.new_tensor(follow)])
        nbytes = {name: count() for name, count in field.nbytes.items()}
        prompts = [torch.cat(each) for each in zip(chats, questions[turns], strict=True)] if "store" in names else []
        restart = median(map(field.after_restart, prompts)) if prompts else None
    tolerance = TOLERANCES[field.model.dtype]
    rows = [_row(name, replies[name], replies[names[0]], nbytes.get(name), tolerance) for name in names]
    summary = {} if restart is None else {"first token after a restart ms": round(restart * 1e3, 1)}
    return {"rows": rows, "summary": summary | _summary(replies, nbytes, restart)}


def chat(args: Namespace) -> Inputs:
    """`--only` takes the names of `TITLES`, and "crowd". `--scale` below 1 also makes fewer turns."""
    release.require("this benchmark")
    known = [*(name for name in TITLES if name != "batch" or batching.IS_AVAILABLE), "crowd"]
    if unknown := set(args.only or ()) - set(known):
        raise CacheError(f"--only does not know {min(unknown)!r} on this release; use some of {', '.join(known)}")
    names = [name for name in known if name in (args.only or known)]
    figures = crowd.measure(args.scale) if "crowd" in names else {}
    if names == ["crowd"]:
        return {"rows": [figures]}
    result = _conversations(args, [name for name in names if name != "crowd"])
    return {**result, "summary": result["summary"] | figures}
