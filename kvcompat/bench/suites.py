"""The benchmarks, from the command's options to rows of results."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from kvcompat.adapters import arguments, benchmarks, loading, plan, release
from kvcompat.bench import decoder, machine, needles, operations, prose, quality, stream, whisper
from kvcompat.bench.workloads import GPU_WORKLOADS, WORKLOADS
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


def _benches(args: Namespace, longest: int) -> Iterator[tuple[str | None, decoder.Bench]]:
    """One at a time, so that only one large model is held. Each comes with the name of its shape, if it has one."""
    device = arguments.checked_device(args.device)
    for shape in args.shape or ():
        model = benchmarks.random_llama(benchmarks.SHAPES[shape], loading.DTYPES[args.dtype or "bfloat16"], device)
        text = torch.randint(3, model.config.vocab_size, (longest,), device=device)
        yield shape, decoder.Bench(model, text, decoder.random_context(model, longest), args.tokens, args.scale)
    if args.shape:
        return
    model = _model(args, "float32")
    _check_length(model, longest + max(args.tokens, decoder.COLD_TOKENS) + decoder.QUESTION_TOKENS, "--scale")
    text = torch.tensor(prose.token_ids(loading.tokenizer_of(args.model), longest, args.text), device=device)
    context = decoder.context_of(model, text)
    for dtype in [args.dtype] if args.dtype else ["float32", "bfloat16"]:
        own = model if dtype == "float32" else _model(args, dtype)
        yield None, decoder.Bench(own, text, context, args.tokens, args.scale)


def speed(args: Namespace) -> Result:
    known = GPU_WORKLOADS if args.shape else WORKLOADS
    if args.shape:
        release.require("this benchmark")
    names = _chosen(args.only, (each.name for each in known))
    workloads = [each for each in known if each.name in names and (args.only or decoder.supported(each))]
    longest = max(round(max(max(each.lengths) for each in workloads) * args.scale), 16 * decoder.QUESTION_TOKENS)
    bandwidth = machine.bandwidth(arguments.checked_device(args.device))
    result: Result = {"rows": [], "contenders": [], "summary": {"copy bandwidth GB/s": round(bandwidth / 1e9, 1)}}
    attached: dict[str | None, list[Result]] = {}
    for shape, bench in _benches(args, longest):
        for workload in _progress(workloads, len(workloads)):
            titled = workload._replace(title=f"{shape}, {workload.title}") if shape else workload
            row, contenders = bench.measure(titled, args.repeats, bandwidth, args.all_contenders)
            result["rows"].append(row)
            result["contenders"] += contenders
            attached.setdefault(shape, []).extend([row] * workload.attached)
    for shape, rows in attached.items():
        for column in ("speed-up", "over DynamicCache", "attention speed-up"):
            if ratios := [row[column] for row in rows if row.get(column)]:
                label = f"{column}, geometric mean of {len(ratios)} attached rows" + (f" of {shape}" if shape else "")
                result["summary"][label] = round(geometric_mean(ratios), 2)
    return result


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
