"""`kvcompat bench`"""

import argparse
import json

from kvcompat.cli.options import add_model_options, positive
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=f"a model on the hub, or a folder (default: {DECODER})")
    kinds = parser.add_mutually_exclusive_group()
    for flag, suite, summary in (
        ("--quality", "recall", "recall and divergence against bytes, for each compression method"),
        ("--whisper", "static", f"one static allocation at several batch sizes (default model: {WHISPER})"),
        ("--operations", "costs", "each operation on a cache, loading, and the cost of compressing"),
        ("--stream", "streaming", "a long text through a SinkCache"),
    ):
        kinds.add_argument(flag, dest="suite", action="store_const", const=suite, help=summary)
    parser.add_argument("--only", type=lambda text: text.split(","), metavar="A,B", help="only these rows or methods")
    parser.add_argument("--repeats", type=positive, default=3, help="interleaved runs a row (default: %(default)s)")
    parser.add_argument("--tokens", type=positive, default=8, help="steps timed in a run (default: %(default)s)")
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
    from kvcompat.bench import chart, machine, suites

    args.model = args.model or (WHISPER if args.suite == "static" else DECODER)
    args.tokens += 1  # the first step of `generate` is not a decoding step
    figure = args.chart and chart.new_figure(args.chart)
    setup = {"model": args.model, **machine.describe(arguments.checked_device(args.device))}
    with torch.no_grad():
        result = {"setup": setup, **getattr(suites, args.suite or "speed")(args)}
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        facts = [f"{name}: {value or 'none'}" for name, value in (setup | result.get("summary", {})).items()]
        print("\n".join([table(result["rows"]), "", *facts]))
    if figure:
        chart.draw(figure, result["rows"], f"{args.model}, transformers {setup['transformers']}", args.chart)
    return int(any(row.get("logits") == "DIFFER" for row in result["rows"]))
