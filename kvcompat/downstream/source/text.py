"""From a file's bytes to its text and its syntax tree, or to an error that names the cause."""

import ast
import codecs
import platform
import warnings
from importlib.util import decode_source
from pathlib import Path

from kvcompat.errors import CacheError

MAX_BYTES = 4 * 2**20


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CacheError(f"cannot read it: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise CacheError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB; leave it out with --exclude")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise CacheError("it is saved as UTF-16; save it as UTF-8")
    return data


def decode(data: bytes) -> str:
    """As Python reads source: UTF-8 unless the file declares an encoding, and every line end as a newline."""
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise CacheError(f"cannot decode it ({error}); save it as UTF-8") from error


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escape sequences, which are not our business
            return ast.parse(text)
    except SyntaxError as error:
        where = f", line {error.lineno}" if error.lineno else ""
        raise CacheError(f"cannot parse it as Python {platform.python_version()}{where}: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:  # null bytes; nesting too deep for the parser
        raise CacheError(f"cannot parse it: {str(error) or 'it is nested too deeply'}") from error
