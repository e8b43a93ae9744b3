"""The benchmarks, from the command's options to rows of results."""

from argparse import Namespace
from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from kvcompat.adapters import arguments, loading, plan, release
from kvcompat.bench import decoder, machine, needles, operations, prose, quality, stream, whisper
from kvcompat.bench.workloads import WORKLOADS
from kvcompat.errors import CacheError

T = TypeVar("T")
Result = dict[str, Any]


def _progress(items: Iterable[T], total: int) -> Iterable[T]:
    bar: Iterable[T] = tqdm(items, total=total, desc="bench", leave=False)
    return bar


def _model(args: Namespace, dtype: str | None, encodes: bool = False) -> Any:
    model = loading.pretrained(args.model, loading.DTYPES[dtype or "float32"])
    if hasattr(model.config, "num_mel_bins") != encodes or (model.config.is_encoder_decoder and not encodes):
        raise CacheError(f"this benchmark needs a {'Whisper' if encodes else 'decoder-only'} model, not {args.model}")
    return model.to(arguments.checked_device(args.device))


def _chosen(wanted: list[str] | None, known: Iterable[str]) -> list[str]:
    known = list(dict.fromkeys(known))
    if unknown := set(wanted or ()) - set(known):
        raise CacheError(f"--only does not know {min(unknown)!r}; use some of {', '.join(known)}")
    return wanted or known


def _check_length(model: Any, tokens: int, fix: str) -> None:
    if tokens > (limit := plan.learned_positions(model)):
        raise CacheError(f"this needs {tokens} positions, and the model has {limit:.0f}; lower {fix}")


def speed(args: Namespace) -> Result:
    names = _chosen(args.only, (each.name for each in WORKLOADS))
    workloads = [each for each in WORKLOADS if each.name in names and (args.only or decoder.supported(each))]
    model = _model(args, "float32")
    longest = max(round(max(max(each.lengths) for each in workloads) * args.scale), 16 * decoder.QUESTION_TOKENS)
    _check_length(model, longest + max(args.tokens, decoder.COLD_TOKENS) + decoder.QUESTION_TOKENS, "--scale")
    text = torch.tensor(prose.token_ids(loading.tokenizer_of(args.model), longest, args.text), device=model.device)
    context, bandwidth = decoder.context_of(model, text), machine.bandwidth(model.device)
    rows = []
    for dtype in [args.dtype] if args.dtype else ["float32", "bfloat16"]:
        bench = decoder.Bench(
            model if dtype == "float32" else _model(args, dtype), text, context, args.tokens, args.scale
        )
        rows += [bench.measure(each, args.repeats, bandwidth) for each in _progress(workloads, len(workloads))]
    counted = [row for row in rows if row.pop("in mean")]
    summary = {"copy bandwidth GB/s": round(bandwidth / 1e9, 1)}
    if counted:
        summary["geometric mean"] = round(geometric_mean(row["speed-up"] for row in counted), 2)
        dynamic = geometric_mean(row["over DynamicCache"] or row["speed-up"] for row in counted)
        summary["geometric mean over DynamicCache"] = round(dynamic, 2)
    return {"rows": rows, "summary": summary}


def static(args: Namespace) -> Result:
    release.require("this benchmark")
    modes, model = _chosen(args.only, ("eager", "compiled")), _model(args, args.dtype, encodes=True)
    rows = (row for mode in modes for row in whisper.measure(model, mode == "compiled", args.scale))
    return {"rows": list(_progress(rows, len(modes) * len(whisper.BATCHES)))}


def streaming(args: Namespace) -> Result:
    model, window = _model(args, args.dtype), max(round(stream.WINDOW * args.scale), 32)
    ids = prose.token_ids(loading.tokenizer_of(args.model), max(round(stream.TOKENS * args.scale), 256) + 1, args.text)
    return {
        "rows": list(_progress(stream.measure(model, torch.tensor(ids, device=model.device), window), stream.PARTS))
    }


def costs(args: Namespace) -> Result:
    release.require("this benchmark")
    parts, model = _chosen(args.only, ("caches", "prompts")), _model(args, args.dtype)
    sizes = operations.SHORT, operations.LONG, operations.COMPRESSED
    short, long, compressed = (max(round(size * args.scale), 2) for size in sizes)
    _check_length(model, long, "--scale")
    text = torch.tensor(prose.token_ids(loading.tokenizer_of(args.model), long, args.text), device=model.device)
    runs = [operations.on_caches(model, text[:length], args.repeats) for length in (short, long) if "caches" in parts]
    runs += [operations.on_prompts(model, text[:compressed], args.repeats)] if "prompts" in parts else []
    return {"rows": [row for run in _progress(runs, len(runs)) for row in run]}


def recall(args: Namespace) -> Result:
    methods = _chosen(args.only, (each.method.partition(",")[0] for each in quality.settings(None)))
    chosen = quality.settings(args.only and methods, args.ratio)
    sentences, model = prose.sentences(args.text), _model(args, args.dtype)
    _check_length(model, args.context + needles.FOLLOWING_TOKENS + 64, "--context")
    tokenizer = loading.tokenizer_of(args.model)
    documents = list(needles.documents(tokenizer, sentences, args.context, args.questions, args.seed))
    return {"rows": quality.measure(model, tokenizer, _progress(documents, len(documents)), chosen)}
