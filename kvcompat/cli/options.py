"""Options that several commands have."""

import argparse


def add_model_options(parser: argparse.ArgumentParser, dtype: str | None) -> None:
    parser.add_argument("--device", default="cpu", help="default: %(default)s")
    parser.add_argument("--dtype", default=dtype, choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1,000,000")
    return int(text)
