"""`kvcompat verify`"""

import argparse
import contextlib
import json
import os
import sys

import kvcompat
from kvcompat.cli.options import add_model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a model on the hub, or a folder; by default a tiny built-in one")
    parser.add_argument(
        "--cache",
        default="DynamicCache",
        metavar="NAME_OR_IMPORT_PATH",
        help="a kvcompat class, or any class or function, as in transformers:DynamicCache (default: %(default)s)",
    )
    parser.add_argument("--attach", action="store_true", help="attach the model first")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's own code, with the old API restored"
    )
    parser.add_argument("--max-tokens", type=int, default=2048, help="the longest text (default: %(default)s)")
    add_model_options(parser, "float32")


def run(args: argparse.Namespace) -> int:
    from kvcompat.adapters import arguments, loading
    from kvcompat.verification.factories import factory_for

    device, dtype = arguments.checked_device(args.device), loading.DTYPES[args.dtype]
    sys.path.append(os.getcwd())  # where a user's cache most likely is
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if args.trust_remote_code:
            stack.enter_context(kvcompat.install())
        if args.model is None:
            model = loading.tiny_model().to(dtype)
        else:
            model = loading.pretrained(args.model, dtype, args.trust_remote_code)
        model.to(device)
        if args.attach:
            kvcompat.attach(model)
        report = kvcompat.verify(model, factory_for(args.cache, model), max_tokens=args.max_tokens)
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 0 if report else 1
