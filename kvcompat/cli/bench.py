"""`kvcompat bench`"""

import argparse
import json

from kvcompat.cli.options import add_model_options, positive
from kvcompat.errors import CacheError
from kvcompat.tables import table

DECODER, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"


def _scale(text: str) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError("it must be above 0, and at most 100")
    return float(text)


def _ratios(text: str) -> list[float]:
    ratios = [float(each) for each in text.split(",")]
    if not all(1 <= each < float("inf") for each in ratios):
        raise argparse.ArgumentTypeError("each must be 1 or more")
    return ratios


def _shapes(text: str) -> list[str]:
    if not set(text.split(",")) <= {"8b", "1b", "tiny"}:
        raise argparse.ArgumentTypeError("each must be 8b, 1b or tiny")
    return text.split(",")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=f"a model on the hub, or a folder (default: {DECODER})")
    kinds = parser.add_mutually_exclusive_group()
    for flag, suite, summary in (
        ("--quality", "recall", "recall and divergence against bytes, for each compression method"),
        ("--whisper", "static", f"one static allocation at several batch sizes (default model: {WHISPER})"),
        ("--operations", "costs", "each operation on a cache, loading, and the cost of compressing"),
        ("--chat", "chat", "conversations of several users, with and without a PrefixStore"),
        ("--stream", "streaming", "a long text through a SinkCache"),
    ):
        kinds.add_argument(flag, dest="suite", action="store_const", const=suite, help=summary)
    parser.add_argument("--only", type=lambda text: text.split(","), metavar="A,B", help="only these rows or methods")
    parser.add_argument("--repeats", type=positive, default=3, help="calls a row, the first included (default: 3)")
    parser.add_argument("--tokens", type=positive, help="steps timed in a call (default: 8, or 64 on a GPU)")
    parser.add_argument(
        "--shape",
        type=_shapes,
        metavar="8b,1b,tiny",
        help="random weights of these sizes and the rows for a GPU, in place of a model (default on a GPU: 8b,1b)",
    )
    parser.add_argument(
        "--all-contenders",
        action=argparse.BooleanOptionalAction,
        help="also time the compiled StaticCache and generate_batch of transformers (default: on a GPU)",
    )
    parser.add_argument("--scale", type=_scale, default=1.0, help="multiplies the lengths of the timed workloads")
    parser.add_argument("--context", type=positive, default=2000, help="tokens, for --quality (default: %(default)s)")
    parser.add_argument("--questions", type=positive, default=102, help="for --quality (default: %(default)s)")
    parser.add_argument("--ratio", type=_ratios, metavar="20,27", help="for --quality: only these sizes")
    parser.add_argument("--seed", type=int, default=0, help="of the codes, for --quality")
    parser.add_argument("--text", metavar="FILE", help="UTF-8 prose, in place of Python's language reference")
    parser.add_argument("--chart", metavar="FILE", help="also draw the results, as .png, .svg or .pdf")
    add_model_options(parser, None)


def run(args: argparse.Namespace) -> int:
    import torch

    from kvcompat.adapters import arguments
    from kvcompat.bench import chart, chat, machine, suites

    on_gpu = arguments.checked_device(args.device).type != "cpu"
    if args.shape and (args.model or args.suite):
        raise CacheError("--shape stands for the model of the decoding benchmark; leave out the model, or --shape")
    if args.chart and args.suite == "chat":
        raise CacheError("--chat has no chart; leave out --chart")
    if on_gpu and not (args.model or args.suite or args.shape):
        args.shape = ["8b", "1b"]
    default = WHISPER if args.suite == "static" else DECODER
    args.model = f"random weights: {', '.join(args.shape)}" if args.shape else args.model or default
    args.all_contenders = on_gpu if args.all_contenders is None else args.all_contenders
    args.tokens = (args.tokens or (64 if on_gpu else 8)) + 1  # the first step of `generate` is not a decoding step
    figure = args.chart and chart.new_figure(args.chart)
    setup = {"model": args.model, **machine.describe(arguments.checked_device(args.device))}
    with torch.no_grad():
        suite = chat.chat if args.suite == "chat" else getattr(suites, args.suite or "speed")
        result = {"setup": setup, **suite(args)}
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        facts = [f"{name}: {value or 'none'}" for name, value in (setup | result.get("summary", {})).items()]
        print("\n".join([*(table(result[name]) + "\n" for name in ("rows", "contenders") if name in result), *facts]))
    if figure:
        chart.draw(figure, result["rows"], f"{args.model}, transformers {setup['transformers']}", args.chart)
    return int(any(row.get("logits") == "DIFFER" for row in result["rows"]))
